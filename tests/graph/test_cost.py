"""What keeps a step cheap, on any device, as far as a CPU can show it."""

import gc

import pytest
import torch
import torch.nn.functional as F
from nets import Residual, calibrated, conv_bn, images, train_steps
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bittrue.numerics import compiled
from bittrue.numerics.activations import Site, quantize
from bittrue.numerics.formats import Format


def bytes_kept(model, x):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logits = model.train()(x)
    assert logits.requires_grad
    return sum(sizes.values())


@pytest.mark.parametrize(("bits", "share"), [("w8a8", 0.35), ("w4a4", 0.6)])
def test_activations_are_kept_as_bytes(bits, share):
    model, x = Residual(), images(8, 32)
    assert bytes_kept(calibrated(model, x, bits=bits), x) < share * bytes_kept(model, x)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": "w8a8"},
        {"bits": "w4a4"},
        {"bits": "binary"},
        {"target": "tidl-pow2", "bn_fold": "ti"},
        {"bn_fold": "two-conv"},
    ],
    ids=str,
)
def test_a_step_reads_no_value_on_the_host(options, monkeypatch):
    """The meta device has shapes but no values, so any wait for a GPU is an error there."""
    monkeypatch.setattr(compiled, "_can_compile", False)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    # PyTorch has no meta kernel for it.
    monkeypatch.setattr(torch, "batch_norm_update_stats", lambda x, mean, var, _: (mean, var))
    q = calibrated(nn.Sequential(conv_bn(3, 3), nn.SiLU(), Residual()), **options).train()
    assert q.calibrated
    q.to("meta")(images().to("meta")).sum().backward()
    assert all(each.grad.is_meta for each in q.parameters())


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_work_and_memory_stay_flat_over_500_steps():
    x = images(2, 8)
    q = calibrated(nn.Sequential(conv_bn(3, 4), nn.ReLU(), conv_bn(4, 4)), x, bn_fold="live")
    optimizer = torch.optim.Adam(q.parameters(), 1e-3)

    def after(steps):
        train_steps(q, x, steps, optimizer)
        with Operations() as operations:
            train_steps(q, x, 1, optimizer)
        q(x)
        gc.collect()
        return operations.count, sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert after(2) == after(500)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [2**10, compiled.MIN_FUSED_SIZE])
def test_half_precision_values_get_the_codes_of_float32(count, dtype):
    site = Site(torch.tensor([0.0213, -131, 124, 0]), Format(bits=8, low=0, high=255))
    x = torch.randn(count).to(dtype)
    with torch.autocast("cpu", dtype):
        found = quantize(x, site)
    assert found.values.dtype == dtype
    assert torch.equal(found.codes, quantize(x.float(), site).codes)


@pytest.mark.heavy
@pytest.mark.parametrize("bits", ["w8a8", "w4a4"])
def test_every_kernel_compiles_whole_and_serves_sizes_that_it_never_saw(bits):
    """Kernels are compiled with `fullgraph`, so a graph break would raise."""
    model = nn.Sequential(conv_bn(3, 6), nn.SiLU(), conv_bn(6, 3), Residual())
    q = calibrated(model, images(2, 96), bits=bits).train()
    # Long sums and bfloat16 gradients are variants that begin at some size, so both ends warm up.
    for count in (5, 12, 7, 10):
        with torch.compiler.set_stance("default" if count in (5, 12) else "fail_on_recompile"):
            F.cross_entropy(q(images(count, 96)), torch.arange(count) % 5).backward()
    assert compiled._can_compile
