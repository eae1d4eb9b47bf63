import os
import subprocess
import sys

import pytest
import torch

from bittrue.numerics.activations import RESIDUE_UNITS, Site, decode, pack_limits, quantize
from bittrue.numerics.compiled import MIN_FUSED_SIZE, kernel
from bittrue.numerics.formats import Format
from bittrue.numerics.weights import quantize_weight

# The first runs as written, and the second is compiled.
SHAPES = [(3, 5, 7, 7), (9, 21, 17, 13)]
assert torch.Size(SHAPES[0]).numel() < MIN_FUSED_SIZE < torch.Size(SHAPES[1]).numel()


def rounded(steps):
    return steps + (steps.round() - steps).detach()


def leaves(*values):
    return [torch.as_tensor(value).clone().requires_grad_() for value in values]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("bits", "zero_point"), [(2, 0), (4, 7), (8, 0), (8, 131), (16, 999)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_activations_match_plain_autograd(shape, bits, zero_point, layout):
    torch.manual_seed(bits)
    top = 2**bits - 1
    start = (torch.randn(shape).contiguous(memory_format=layout), 3.0 / top, float(-zero_point))
    upstream = torch.randn(shape)

    x, scale, low = plain = leaves(*start)
    expected = rounded(torch.clamp(x / scale, low, low + top)) * scale
    expected.backward(upstream)
    x, scale, low = fused = leaves(*start)
    limits = pack_limits(scale, low, low + top)
    result = quantize(x * 1, Site(limits, Format(bits=bits, low=0, high=top)), overwrite=True)
    result.values.backward(upstream)

    assert torch.equal(result.values, expected)
    torch.testing.assert_close(fused[0].grad, plain[0].grad)
    torch.testing.assert_close(fused[2].grad, plain[2].grad, rtol=1e-4, atol=1e-5)
    # Residues are stored to half a unit, and those errors add up as a random walk.
    stored = 2 * upstream.norm() / RESIDUE_UNITS
    summed = 1e-6 * top * upstream.norm()
    assert (fused[1].grad - plain[1].grad).abs() < stored + summed
    if bits <= 8:
        assert torch.equal(decode(result.bytes(), limits.detach(), torch.float32), expected)
        assert torch.equal(result._replace(codes=None).bytes(), result.codes)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bits", [2, 8])
def test_weights_match_plain_autograd(shape, bits):
    torch.manual_seed(bits)
    half, column = 2 ** (bits - 1), (shape[0], 1)
    weight = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    ends = torch.full(column, -1.0 * half), torch.full(column, half - 1.0)
    start = (weight, torch.randn(column) * half, torch.rand(column), *ends)
    upstream = torch.randn(shape)

    weight, to_steps, to_real, low, high = plain = leaves(*start)
    expected = torch.clamp(rounded(weight.flatten(1) * to_steps), low - 1e-3, high + 1e-3)
    expected = (rounded(expected) * to_real).view(shape)
    expected.backward(upstream)
    weight, *columns = fused = leaves(*start)
    format = Format(bits=bits, low=-half, high=half - 1)
    result = quantize_weight(weight, torch.cat(columns, 1), format, torch.float32)
    result.backward(upstream)

    torch.testing.assert_close(result, expected)
    for ours, theirs in zip(fused, plain, strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5 * half * 10)


@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[0][1:2]])
def test_what_the_quantizer_adds_is_as_if_added_before(shape):
    site = Site(torch.tensor([0.05, -20, 43, 0]), Format(bits=6, low=0, high=63))
    x, bias = leaves(torch.randn(SHAPES[0]), torch.randn(shape))
    fused = quantize(x, site, bias).values
    plain = quantize(x + (bias if bias.ndim > 1 else bias[:, None, None]), site).values
    assert torch.equal(fused, plain)
    grads = (torch.autograd.grad(each.square().sum(), (x, bias)) for each in (fused, plain))
    torch.testing.assert_close(*grads)


@pytest.mark.heavy
def test_a_kernel_serves_many_variants_in_one_process():
    repeat = kernel(lambda values, word: values * len(word))
    for length in range(10):
        assert repeat(torch.ones(MIN_FUSED_SIZE), "x" * length).unique().tolist() == [length]


WITHOUT_COMPILER = """
import torch
from nets import Residual, calibrated, images, train_steps
x = images(8, 64)
assert train_steps(calibrated(Residual(), x), x).isfinite()
"""


def test_training_runs_without_a_compiler_and_says_so_once(tmp_path, request):
    environment = os.environ | {
        "CXX": str(tmp_path / "no-compiler"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(request.config.rootpath / "tests"),
    }
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILER], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("runs unfused") == 1
