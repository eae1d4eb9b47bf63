"""Convolutions, linear layers and products, which rebuild their inputs from the codes."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from bittrue.graph.layer import real
from bittrue.graph.lean.precision import gradient_type
from bittrue.graph.operators.weighted import Product
from bittrue.numerics.activations import Simulated, decode


def fits_bytes(x: Tensor | Simulated) -> TypeGuard[Simulated]:
    return isinstance(x, Simulated) and x.format.bits <= 8


def _as_bytes(x: Tensor | Simulated) -> tuple[Tensor, Tensor] | None:
    if fits_bytes(x) and torch.is_grad_enabled():
        return x.bytes(), x.limits.detach()
    return None


def product(op: Product, x: Tensor | Simulated, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.to(weight.dtype)
    return _Product.apply(real(x).to(weight.dtype), weight, bias, op, *_as_bytes(x) or ())


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, op: Product, *kept: Tensor
    ) -> Tensor:
        result = op(x, weight, bias)
        ctx.op, ctx.dtype = op, gradient_type(op, x, weight, result)
        ctx.save_for_backward(weight, *kept or [x])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, *limits = ctx.saved_tensors
        dtype, wanted = ctx.dtype, list(ctx.needs_input_grad[:3])
        x = decode(x, limits[0], dtype) if limits else x.to(dtype)
        return *ctx.op.gradients(grad.to(dtype), x, weight.to(dtype), wanted), None, None, None


def multiply(a: Tensor | Simulated, b: Tensor | Simulated) -> Tensor:
    first, second = _as_bytes(a), _as_bytes(b)
    if first and second:
        return _Multiply.apply(real(a), real(b), *first, *second)
    return real(a) * real(b)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, *kept: Tensor) -> Tensor:
        ctx.save_for_backward(*kept)
        return a * b

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes_a, limits_a, codes_b, limits_b = ctx.saved_tensors
        a, b = decode(codes_a, limits_a, grad.dtype), decode(codes_b, limits_b, grad.dtype)
        grad_a = (grad * b).sum_to_size(a.shape)
        times_a = a.mul_(grad) if a.shape == grad.shape else a * grad
        return grad_a, times_a.sum_to_size(b.shape), None, None, None, None
