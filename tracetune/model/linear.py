"""Matrix products in the activations' precision, whatever the weights are stored in.

This is the only file that uses PyTorch's private oneDNN operators. In float32 they are up to three
times as fast as its default on the CPU, and they read 16-bit weights without a float32 copy.
"""

from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

type Weight = Float[Tensor, "output input"]

_SMALLEST = 2**16
_FEWEST_PRODUCTS = 2**22
"""With fewer weights and fewer multiplications than these, oneDNN costs more than it saves."""


def matrix(layer: nn.Linear | Conv1D) -> Weight:
    """GPT-2 stores its weights the other way round."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def product_dtype(rows: Tensor) -> torch.dtype:
    device = rows.device.type
    autocast = not rows.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else rows.dtype


def linear(
    rows: Float[Tensor, "*row input"],
    weight: Weight,
    bias: Float[Tensor, " output"] | None = None,
    update: Float[Tensor, "*row output"] | None = None,
) -> Float[Tensor, "*row output"]:
    """`F.linear` in the precision of the rows, or of autocast where that is on.

    An adapter's `update` joins the sum before it is rounded. Added to a bfloat16 result, one of
    less than 0.2% would be lost.
    """
    if rows.dtype != (dtype := product_dtype(rows)):
        rows = rows.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if not torch.is_grad_enabled():
        return _product(rows, weight, bias, update)
    if update is None and dtype == weight.dtype and not _suits_onednn(rows, weight):
        return nn.functional.linear(rows, weight, bias)
    return _Linear.apply(rows, weight, bias, update)


def batched_linear(
    rows: Float[Tensor, "batch row input"], weights: Float[Tensor, "batch output input"]
) -> Float[Tensor, "batch row output"]:
    if _suits_onednn(rows[0], weights[0]):
        return torch.stack(list(map(linear, rows, weights, strict=True)))
    return rows @ weights.mT


def packed(weight: Weight, dtype: torch.dtype) -> Weight:
    """A copy in the layout that `linear` reads fastest. It serves only without gradients."""
    weight = weight.detach().to(dtype)
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


def can_pack(weight: Weight, dtype: torch.dtype) -> bool:
    return weight.is_cpu and weight.numel() >= _SMALLEST and has_onednn(dtype, dtype)


class _Linear(torch.autograd.Function):
    """The backward pass keeps the stored weight, and not a copy in the rows' precision."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Weight, *terms: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        # Not as a view, which autograd would forbid the model to change in place.
        return _product(rows, weight, *terms).data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(gradient, weight.T) if wanted[0] else None,
            _product(_flat(gradient).T, _flat(rows).T) if wanted[1] else None,
            _flat(gradient).sum(0) if wanted[2] else None,
            gradient if wanted[3] else None,
        )


def _product(
    rows: Tensor, weight: Weight, bias: Tensor | None = None, update: Tensor | None = None
) -> Tensor:
    if update is not None and rows.dtype == torch.float32:
        return _product(rows, weight, bias).add_(update)
    if weight.is_mkldnn or _suits_onednn(rows, weight):
        return _onednn(rows, weight, bias, update)
    weight = weight.to(rows.dtype)
    if update is None:
        return nn.functional.linear(rows, weight, bias)
    if bias is not None and can_pack(weight, rows.dtype):
        return _onednn(rows, weight, bias, update)
    terms = _flat(update if bias is None else update + bias)
    return torch.addmm(terms, _flat(rows), weight.T).view(update.shape)


def _flat(rows: Tensor) -> Tensor:
    return rows.reshape(-1, rows.shape[-1])


def _suits_onednn(rows: Tensor, weight: Weight) -> bool:
    """PyTorch sends bfloat16 products there by itself."""
    products = rows.numel() * len(weight)
    large = products >= (1 if weight.numel() >= _SMALLEST else _FEWEST_PRODUCTS)
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    float32 = rows.is_cpu and rows.dtype == torch.float32
    return large and dense and float32 and has_onednn(rows.dtype, weight.dtype)


def _onednn(rows: Tensor, weight: Weight, bias: Tensor | None, update: Tensor | None) -> Tensor:
    operator = torch.ops.mkldnn._linear_pointwise
    if update is None:
        return operator.default(rows, weight, bias, "none", [], "")
    return operator.binary(rows, update, weight, bias, "add")


@cache
def has_onednn(rows: torch.dtype, weights: torch.dtype) -> bool:
    """Its fast kernels are for x86, and which pairs of types they take depends on the processor."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        _onednn(torch.ones(2, 2, dtype=rows), torch.ones(2, 2, dtype=weights), None, None)
    except AttributeError, RuntimeError:
        return False
    return True
