"""Other quantization libraries, each set up to train with folded batch norm and learned ranges.

Weights are per channel and activations per tensor. Install them with `pip install '.[peers]'`.
"""

import os
import re
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

os.environ.update(NNCF_CI="1", DO_NOT_TRACK="1", ORT_DISABLE_TELEMETRY="1")  # No telemetry.

Quantized = tuple[nn.Module, type[nn.Module]]
"""A calibrated model, and the class of the modules that hold its ranges."""


def torchao(model: nn.Module, images: Tensor, weight_bits: int, activation_bits: int) -> Quantized:
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.learnable_fake_quantize import (
        LearnableFakeQuantize,
        enable_range_learning,
    )
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationConfig, QuantizationSpec
    from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer

    largest_weight = 2 ** (weight_bits - 1) - 1
    weights = QuantizationSpec(
        torch.int8,
        LearnableFakeQuantize.with_args(observer=pt2e.PerChannelMinMaxObserver),
        quant_min=-largest_weight,
        quant_max=largest_weight,
        qscheme=torch.per_channel_symmetric,
        ch_axis=0,
    )
    activations = QuantizationSpec(
        torch.uint8,
        LearnableFakeQuantize.with_args(observer=pt2e.MinMaxObserver),
        quant_min=0,
        quant_max=2**activation_bits - 1,
        qscheme=torch.per_tensor_affine,
    )
    config = QuantizationConfig(activations, activations, weights, None, is_qat=True)
    exported = torch.export.export(fuse(model).train(), (images,)).module()
    quantized = prepare_qat_pt2e(exported, XNNPACKQuantizer().set_global(config))
    with torch.no_grad():
        quantized(images)  # The first batch creates the range parameters.
    return quantized.apply(enable_range_learning), LearnableFakeQuantize


def aimet(model: nn.Module, images: Tensor, weight_bits: int, activation_bits: int) -> Quantized:
    from aimet_torch import QuantizationSimModel
    from aimet_torch.batch_norm_fold import fold_all_batch_norms
    from aimet_torch.model_preparer import prepare_model
    from aimet_torch.quantization.base import QuantizerBase

    model = prepare_model(model)
    fold_all_batch_norms(model, tuple(images.shape), dummy_input=images)
    simulation = QuantizationSimModel(
        model, images, default_param_bw=weight_bits, default_output_bw=activation_bits
    )
    simulation.compute_encodings(lambda quantized: quantized(images))
    return simulation.model.train(), QuantizerBase


def brevitas(model: nn.Module, images: Tensor, weight_bits: int, activation_bits: int) -> Quantized:
    from brevitas.graph import quantize as flow
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.proxy.quant_proxy import QuantProxyFromInjector

    def amended(layers: dict, **options: object) -> dict:
        return {kind: entry and (entry[0], entry[1] | options) for kind, entry in layers.items()}

    # By default it collects statistics for 300 steps before it learns a range.
    activations = partial(amended, bit_width=activation_bits, collect_stats_steps=1)
    quantized = flow.quantize(
        flow.preprocess_for_quantize(model),
        quant_identity_map=activations(flow.QUANT_IDENTITY_MAP),
        quant_act_map=activations(flow.QUANT_ACT_MAP),
        compute_layer_map=amended(
            flow.COMPUTE_LAYER_MAP,
            weight_bit_width=weight_bits,
            weight_scaling_per_output_channel=True,
            weight_scaling_impl_type="parameter_from_stats",
        ),
    ).to(images.device)
    with torch.no_grad(), calibration_mode(quantized):
        quantized(images)
    return quantized.train(), QuantProxyFromInjector


class Untraced(nn.Module):
    """Hides a traced module, which NNCF would send to its backend for inference only."""

    def __init__(self, traced: nn.Module) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, images: Tensor) -> Tensor:
        return self.traced(images)


def nncf(model: nn.Module, images: Tensor, weight_bits: int, activation_bits: int) -> Quantized:
    from nncf import Dataset, QuantizationPreset, quantize
    from nncf.quantization.advanced_parameters import (
        AdvancedQuantizationParameters,
        QuantizationParameters,
    )
    from nncf.torch.quantization.layers import BaseQuantizer

    # It compiles its fast kernels on first use, which takes ninja and more than its default minute.
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "600")
    widths = AdvancedQuantizationParameters(
        weights_quantization_params=QuantizationParameters(num_bits=weight_bits),
        activations_quantization_params=QuantizationParameters(num_bits=activation_bits),
        disable_bias_correction=True,  # It only lengthens the set-up.
    )
    quantized = quantize(
        Untraced(fuse(model)),
        Dataset([images]),
        preset=QuantizationPreset.MIXED,
        subset_size=1,
        advanced_parameters=widths,
    )
    return quantized.train(), BaseQuantizer


@dataclass(frozen=True)
class Peer:
    package: str
    quantize: Callable[[nn.Module, Tensor, int, int], Quantized]

    @property
    def installed(self) -> bool:
        return find_spec(self.package) is not None

    def __call__(self, model: nn.Module, images: Tensor, bits: str) -> nn.Module:
        widths = re.fullmatch(r"w(\d)a(\d)", bits)
        if not widths:
            raise ValueError(f"peers are set up for bits such as w8a8 or w4a4, not {bits}")
        quantized, quantizer = self.quantize(model.eval(), images, *map(int, widths.groups()))
        quantized.to(images.device)
        check_ranges_learn(quantized, quantizer, images)
        return quantized


def check_ranges_learn(model: nn.Module, quantizer: type[nn.Module], images: Tensor) -> None:
    """A range has a gradient only if it rounds or clips, so this also shows that it quantizes."""
    model(images).square().mean().backward()
    quantizers = [each for each in model.modules() if isinstance(each, quantizer)]
    ranges = {each for module in quantizers for each in module.parameters() if each.requires_grad}
    learning = sum(each.grad is not None and bool(each.grad.abs().sum() > 0) for each in ranges)
    model.zero_grad()
    # Not all of them: a zero point has no gradient until something is clipped.
    layers = sum(each.ndim > 1 for each in model.parameters() if each not in ranges)
    if learning <= layers:
        raise RuntimeError(f"only {learning} ranges get a gradient, for {layers} layers")


PEERS = {
    "torchao": Peer("torchao", torchao),
    "aimet": Peer("aimet_torch", aimet),
    "brevitas": Peer("brevitas", brevitas),
    "nncf": Peer("nncf", nncf),
}
