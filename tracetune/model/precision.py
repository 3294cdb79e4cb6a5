"""Which precision each kind of work gets."""

from typing import NamedTuple, get_args

import torch

from tracetune.errors import InputError
from tracetune.model.linear import has_onednn
from tracetune.settings import Dtype


class Precision(NamedTuple):
    analysis: torch.dtype
    """Of the residual stream, and of the products in all work that reads small differences."""
    fast: torch.dtype
    """Of the products in generation and training."""


def choose_precision(dtype: Dtype, device: torch.device) -> Precision:
    if dtype not in get_args(Dtype):
        raise InputError(f"There is no dtype '{dtype}'. Use one of: {', '.join(get_args(Dtype))}.")
    if dtype != "auto":
        return Precision(getattr(torch, dtype), getattr(torch, dtype))
    return Precision(torch.float32, torch.bfloat16 if has_bfloat16(device) else torch.float32)


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies in bfloat16 itself. Emulating that is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    units = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return device.type == "cpu" and units and has_onednn(torch.bfloat16, torch.bfloat16)
