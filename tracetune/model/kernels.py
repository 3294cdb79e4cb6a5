"""Faster forward methods, which stand in for the stock ones while the engine runs a module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from tracetune.model.linear import Weight, can_pack, linear, matrix, packed
from tracetune.model.norm import fused_rms_norm
from tracetune.model.sharding import is_sharded
from tracetune.model.upcasting import is_linear

type Forward = Callable[..., Any]


@contextmanager
def replaced(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Within this, each module runs the given function in place of its own `forward`."""
    # Accelerate sets one on the modules that it dispatches.
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, before in own.items():
            if before is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = before


class Kernels:
    """For products in `dtype`. Frozen weights of another type get copies, up to `memory` bytes."""

    def __init__(self, dtype: torch.dtype, memory: int = 0) -> None:
        self.dtype, self.memory = dtype, memory
        self._copied, self._packed_up_to = 0, 0
        self._found: dict[nn.Module, dict[nn.Module, Forward]] = {}

    def pack(self, memory: int) -> None:
        """Give up gradients, and keep up to so many bytes of weights in the fastest layout."""
        if not self._packed_up_to:
            self._found, self._copied, self._packed_up_to = {}, 0, memory

    def of(self, part: nn.Module) -> dict[nn.Module, Forward]:
        """For those of its modules that have a kernel, and no other stand-in."""
        if part not in self._found:
            free = (module for module in part.modules() if "forward" not in vars(module))
            self._found[part] = {module: own for module in free if (own := self._kernel(module))}
        return self._found[part]

    def _kernel(self, module: Any) -> Forward | None:
        if type(module) is NewGELUActivation:
            return partial(nn.functional.gelu, approximate="tanh")
        if _is_plain_lora(module):
            return partial(_lora, module)
        if not is_linear(module):
            return None if is_sharded(module) else fused_rms_norm(module)
        if is_sharded(module) or (copy := self._copy(matrix(module))) is None:
            return partial(_linear, module)
        return partial(linear, weight=copy, bias=module.bias)

    def _copy(self, weight: Weight) -> Weight | None:
        total = self._copied + weight.numel() * self.dtype.itemsize
        if total > self.memory or weight.requires_grad:
            return None
        fits = total <= self._packed_up_to and self.dtype.itemsize <= weight.itemsize
        if fits and can_pack(weight, self.dtype):
            copy = packed(weight, self.dtype)
        elif self.dtype == torch.bfloat16 and weight.dtype != self.dtype:
            copy = weight.to(self.dtype, memory_format=torch.contiguous_format)
        else:
            return None
        self._copied = total
        return copy


def _linear(layer: nn.Linear, rows: Tensor, update: Tensor | None = None) -> Tensor:
    return linear(rows, matrix(layer), layer.bias, update)


def _is_plain_lora(module: Any) -> bool:
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    special = module.lora_variant or module.merged or module.disable_adapters or module.training
    plain = is_linear(module.base_layer) and "forward" not in vars(module.base_layer)
    return plain and not special and module.active_adapters == list(module.lora_A) == ["default"]


def _lora(layer: Any, rows: Tensor) -> Tensor:
    """PEFT's own adds the update to a rounded product, and converts the rows to float32."""
    update, scale = layer.lora_B["default"](layer.lora_A["default"](rows)), layer.scaling["default"]
    return layer.base_layer(rows, update=update if scale == 1 else update * scale)
