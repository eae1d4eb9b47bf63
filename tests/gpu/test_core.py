import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from nets import Residual, calibrated, exported, images, run_file, train_steps

import bittrue
from bittrue.training.replay import Replayed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a CUDA device"),
]


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "efficientnet_b0"])
def test_evaluation_on_the_gpu_is_bit_true(name, tmp_path):
    torch.manual_seed(0)
    x = images(16, 96).cuda()
    q = bittrue.prepare(torchvision.models.get_model(name).cuda(), x, bn_fold="live")
    bittrue.calibrate(q, [x])
    train_steps(q, x)
    with torch.autocast("cuda"):
        logits = q(x)
    assert logits.is_cuda and logits.std(0).max() > 0
    assert torch.equal(logits.cpu(), run_file(exported(q, tmp_path), x))
    assert bittrue.verify(q, tmp_path / "model.onnx", [x]).ok


@pytest.mark.parametrize("bits", ["w8a8", "w4a4"])
def test_gradients_are_the_cpus(bits):
    torch.manual_seed(0)
    on_cpu = calibrated(Residual(), bits=bits).train()
    on_gpu, x, labels = copy.deepcopy(on_cpu).cuda(), images(), torch.arange(8) % 5
    F.cross_entropy(on_cpu(x), labels).backward()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        F.cross_entropy(on_gpu(x.cuda()), labels.cuda()).backward()
    expected, found = (
        torch.cat([each.grad.flatten().cpu() for each in q.parameters()]) for q in (on_cpu, on_gpu)
    )
    # A few values on a tie may round the other way.
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", ["w8a8", "w4a4"])
def test_a_step_never_waits_for_the_device(bits, dtype):
    x = images().cuda()
    q = calibrated(Residual().cuda(), x, bits=bits).train()
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", dtype):
                loss = q(x).float().square().mean()
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.grad.dtype == torch.float32 for each in q.parameters())
    assert all(each.grad.isfinite().all() for each in q.parameters())


@pytest.mark.parametrize("bits", ["w8a8", "w4a4"])
def test_replaying_gives_the_same_training(bits):
    torch.manual_seed(0)
    plain = calibrated(Residual().cuda(), images().cuda(), bits=bits).train()
    recorded = copy.deepcopy(plain)
    for model in (plain, Replayed(recorded)):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            for step, count in enumerate((8, 8, 3, 8)):
                optimizer.zero_grad()
                for part in range(2):
                    with torch.autocast("cuda", torch.bfloat16):
                        logits = model(images(count, seed=2 * step + part).cuda())
                    logits.float().square().mean().backward()
                optimizer.step()
    torch.testing.assert_close(recorded.state_dict(), plain.state_dict())
