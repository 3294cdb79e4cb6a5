"""RMS normalisation in fewer passes over the activations than transformers' own takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tracetune.model.linear import product_dtype


def fused_rms_norm(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """A function that equals the module, if that is a frozen RMSNorm."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or weight is None or not eps:
        return None
    if weight.requires_grad or weight.ndim != 1 or weight.dtype != torch.float32:
        return None
    # Families differ in how the weight gives the gain. On a large constant, the output is the gain.
    gain = module.forward(torch.full_like(weight, 2.0**20)[None])[0]
    sample = torch.linspace(-1, 2, len(weight), device=weight.device)[None] * eps**0.5
    expected = nn.functional.rms_norm(sample, gain.shape, gain, eps)
    same = torch.allclose(module.forward(sample), expected, atol=1e-6)
    return partial(_rms_norm, gain, eps) if same else None


def _rms_norm(gain: Float[Tensor, " width"], eps: float, rows: Tensor) -> Tensor:
    """It gives the type that the projections after it take, so that each need not convert it."""
    dtype, rows = product_dtype(rows), rows.float()
    if rows.is_cpu and rows.requires_grad:  # only the GPU has a fused backward pass
        return _RmsNorm.apply(rows, gain, eps).to(dtype)
    return nn.functional.rms_norm(rows, gain.shape, gain, eps).to(dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = (length.square() / len(gain) + eps).rsqrt()
        ctx.save_for_backward(rows, gain, scale)
        return (rows * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, gain, scale = ctx.saved_tensors
        gradient = gradient * gain
        along = torch.linalg.vecdot(gradient, rows)[..., None] * scale.square() / len(gain)
        return gradient.addcmul_(rows, along, value=-1).mul_(scale), None, None
