"""One model of each family through prepare, calibrate, a training step, save, load, export, verify.

python benchmarks/sweep.py [MODEL...] [--target onnxruntime] [--bits w8a8]
"""

import argparse
import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import bittrue
from bittrue.deploy.export import file_name
from bittrue.deploy.verification import Verification

TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
inception_v3 maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18
resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32
wide_resnet50_2""".split()  # noqa: SIM905
TIMM = """convmixer_768_32 convnextv2_atto cspdarknet53 deit_tiny_patch16_224 dla34
edgenext_xx_small efficientformer_l1 ese_vovnet19b_dw ghostnet_050 hardcorenas_a lcnet_050
levit_128s mixer_s32_224 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_regnet_b0
poolformer_s12 repvgg_a0 resnest14d""".split()  # noqa: SIM905
MODELS = [*TORCHVISION, *(f"timm/{name}" for name in TIMM)]
# These are built for 224 pixels. The others take any size, and a small one saves time.
FIXED_SIZE = ("alexnet", "vgg", "maxvit", "vit_b", "deit", "efficientformer", "levit", "mixer_s")
CLASSES = 10


def build(name: str) -> tuple[nn.Module, Tensor]:
    """Random weights, with gains and statistics such as training leaves."""
    torch.manual_seed(0)
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"), num_classes=CLASSES)
    else:
        old = {"init_weights": True, "aux_logits": False}
        options = old if name in ("googlenet", "inception_v3") else {}
        model = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    side = 224 if any(part in name for part in FIXED_SIZE) else 96
    images = torch.randn(4, 3, side, side)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                module.momentum = 1.0
                module.weight.normal_(0.5, 0.5)
            elif isinstance(module, nn.Linear) and not module.weight.any():
                module.reset_parameters()  # A head of zeros would make every file right.
        model.train()(images)
    return model.eval(), images


def whole_way(name: str, target: str, bits: str, folder: Path) -> Verification:
    model, images = build(name)
    q = bittrue.prepare(model, images, target, bits)
    with torch.no_grad():
        expected = model(images)
        if (q.float_copy()(images) - expected).abs().max() > 0.01 * expected.abs().max():
            raise bittrue.RunError("With its quantizers off, it differs from the original.")
    bittrue.calibrate(q, [images], calibration="mse")
    optimizer = torch.optim.Adam(bittrue.param_groups(q), 1e-5)
    F.cross_entropy(q.train()(images), torch.arange(len(images))).backward()
    optimizer.step()
    bittrue.save(q, folder / "q.safetensors")
    q = bittrue.load(folder / "q.safetensors")
    return bittrue.verify(q, bittrue.export(q, folder / file_name(q))[0], [images[:3]])


def row(name: str, target: str, bits: str) -> tuple[bool, list[object]]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            result = whole_way(name, target, bits, Path(folder))
    except (bittrue.InputError, bittrue.RunError) as error:
        return False, [" ".join(str(error).split()), *[""] * 4]
    verdict = "passes" if result.ok else " ".join(result.problems)
    standard = "logits" if result.bit_true else "layers"
    return result.ok, [verdict, standard, result.mismatches, result.integer_ops, result.float_ops]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--bits", default="w8a8")
    args = parser.parse_args()
    print("| Model | Result | Standard | Mismatches | Integer operators | Float operators |")
    print("|---|---|---|--:|--:|--:|")
    passed = 0
    for name in args.models:
        ok, cells = row(name, args.target, args.bits)
        passed += ok
        print(f"| `{name}` | {' | '.join(map(str, cells))} |", flush=True)
    print(f"\n{passed} of {len(args.models)} pass.")


if __name__ == "__main__":
    main()
