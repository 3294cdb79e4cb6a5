"""Computing in float32 with weights that stay in the 16 bits that they were published in.

Those weights are exact in float32, so the results are those of a float32 copy of the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from tracetune.model.linear import linear, matrix

_HALVES = {frozenset({"BF16"}): torch.bfloat16, frozenset({"F16"}): torch.float16}


def published_dtype(name: str | Path) -> torch.dtype:
    """The narrowest type that holds a checkpoint's matrices. Its config may state another."""
    optional = {"_raise_exceptions_for_missing_entries": False}
    if single := cached_file(name, SAFE_WEIGHTS_NAME, **optional):
        paths = [single]
    else:
        paths, _ = get_checkpoint_shard_files(name, cached_file(name, SAFE_WEIGHTS_INDEX_NAME))
    types = set()
    for path in paths:
        with safe_open(path, "pt") as file:
            tensors = map(file.get_slice, file.keys())
            types |= {tensor.get_dtype() for tensor in tensors if len(tensor.get_shape()) > 1}
    return _HALVES.get(frozenset(types - {"BOOL", "U8", "I64"}), torch.float32)


@contextmanager
def matrices_in(dtype: torch.dtype) -> Iterator[None]:
    """A model that loads within this keeps its large weights in `dtype`, and the rest as asked."""

    def narrowed(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        owner = isinstance(module, nn.Linear | Conv1D | nn.Embedding) or _holds_experts(module)
        large = weight.is_meta and weight.ndim > 1 and owner
        return nn.Parameter(weight.to(dtype)) if large and weight.dtype != dtype else None

    with register_module_parameter_registration_hook(cast(Any, narrowed)):
        yield


def compute_in_float32(network: nn.Module) -> None:
    """Let each module that has 16-bit weights take and give float32 activations."""
    for module in network.modules():
        if (kind := _kind(module)) is None or isinstance(module, _Float32):
            continue
        module.__class__ = _subclass(kind, cast(Any, type(module)))
        if "_old_forward" in vars(module):  # what Accelerate calls on a module that it dispatches
            vars(module)["_old_forward"] = type(module).forward.__get__(module)


def is_linear(module: nn.Module) -> bool:
    # A subclass, such as Phi-MoE's router, returns more than a product.
    return type(module) in (nn.Linear, Conv1D) or isinstance(module, _Linear)


def _kind(module: nn.Module) -> type | None:
    if hasattr(module, "parameter_name"):
        return _Adapted
    if all(weight.dtype.itemsize >= 4 for weight in module.parameters(recurse=False)):
        return None
    if type(module) is nn.Embedding or hasattr(module, "scalar_embed_scale"):
        return _Embedding
    return _Linear if is_linear(module) else _Copying


def _holds_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


@cache
def _subclass(kind: type, stock: type) -> type:
    return type(stock.__name__, (kind, stock), {})


@contextmanager
def _given(module: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Within this, the module finds these in place of its parameters."""
    vars(module).update(weights)
    try:
        yield
    finally:
        for name in weights:
            del vars(module)[name]


class _Float32:
    """Marks the classes that `compute_in_float32` puts before a module's own."""


class _Linear(_Float32):
    def forward(self: Any, rows: Tensor) -> Tensor:
        return linear(rows, matrix(self), self.bias)


class _Embedding(_Float32):
    def forward(self: Any, tokens: Tensor) -> Tensor:
        rows = nn.functional.embedding(tokens, self.weight, self.padding_idx)
        return rows.float() * getattr(self, "scalar_embed_scale", 1)  # Gemma's


class _Copying(_Float32):
    """Any other module. Its weights have float32 copies for the length of one call."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        fast = _holds_experts(self) and torch.is_autocast_enabled(args[0].device.type)
        names = () if fast else dict(self.named_parameters(recurse=False)).keys() - vars(self)
        with _given(self, {name: getattr(self, name).float() for name in names}):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


class _Adapted(_Float32):
    """PEFT adds an update of experts to their weights, where 16 bits would round it away."""

    def forward(self: Any, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.merged or self.disable_adapters:
            return super().forward(rows, *args, **kwargs)  # type: ignore[misc]
        with torch.autocast(rows.device.type, enabled=False):
            tuned = sum(map(self.get_delta_weight, self.active_adapters), self.get_param().float())
            with _given(self.get_base_layer(), {self.parameter_name: tuned}):
                return self.base_layer(rows.float(), *args, **kwargs)
