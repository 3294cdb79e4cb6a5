"""The rows and columns of the weight matrices that a mask stands for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from tracetune.errors import InputError
from tracetune.model.anatomy import Anatomy
from tracetune.model.upcasting import is_linear
from tracetune.tuning.mask import Mask

_STACKED_QKV = {"gpt2", "phi3"}
"""Fused projections that hold all queries, then all keys, then all values."""
_INTERLEAVED_QKV = {"gpt_neox", "persimmon"}
"""Those that hold each head's query, key and value in turn."""


@dataclass(frozen=True)
class Slice:
    """Some of the outputs or inputs of a linear layer, or of a bare parameter such as experts'."""

    path: str
    side: Literal["outputs", "inputs"]
    index: tuple[int, ...]
    size: int
    bias: bool = False
    bare: bool = False


def shape(parameter: nn.Parameter) -> tuple[int, ...]:
    """The whole shape, also of a parameter that ZeRO-3 has sharded."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def features(module: nn.Linear | Conv1D) -> tuple[int, int]:
    """A linear layer's outputs and inputs. GPT-2 stores its weights the other way round."""
    return (
        (module.nf, module.nx)
        if isinstance(module, Conv1D)
        else (module.out_features, module.in_features)
    )


def find_slices(
    network: nn.Module, anatomy: Anatomy, mask: Mask, freeze_kv: bool = False
) -> list[Slice]:
    mask.check(anatomy)
    slices: list[Slice] = []
    for layer in sorted({layer for layer, _ in mask.heads}):
        heads = sorted(head for at, head in mask.heads if at == layer)
        groups = [] if freeze_kv else sorted({anatomy.group(head) for head in heads})
        slices += _attention(network, anatomy, f"{anatomy.blocks}.{layer}", heads, groups)
    for layer in sorted(mask.mlps):
        slices += _whole(network, f"{anatomy.blocks}.{layer}.{anatomy.mlp}")
    return slices


def count_parameters(
    network: nn.Module, anatomy: Anatomy, mask: Mask, freeze_kv: bool = False
) -> int:
    return sum(part.size for part in find_slices(network, anatomy, mask, freeze_kv))


def _attention(
    network: nn.Module, anatomy: Anatomy, block: str, heads: list[int], groups: list[int]
) -> Iterator[Slice]:
    def rows(slots: Iterable[int]) -> tuple[int, ...]:
        width = anatomy.head_width
        return tuple(
            row for slot in sorted(slots) for row in range(slot * width, (slot + 1) * width)
        )

    if len(anatomy.qkv) == 3:
        slots = [heads, groups, groups]
    elif anatomy.family in _STACKED_QKV:
        starts = anatomy.heads, anatomy.heads + anatomy.kv_heads
        slots = [heads + [start + group for start in starts for group in groups]]
    elif anatomy.family in _INTERLEAVED_QKV:
        slots = [[3 * head for head in heads] + [3 * group + k for k in (1, 2) for group in groups]]
    else:
        raise InputError(
            f"The family '{anatomy.family}' fuses queries, keys and values in an order that "
            "tracetune does not know, so its heads cannot be tuned. Use --heads 0."
        )
    for path, index in zip(anatomy.qkv, map(rows, slots), strict=True):
        if index:
            inputs = features(_base(network, f"{block}.{path}"))[1]
            yield Slice(f"{block}.{path}", "outputs", index, len(index) * inputs)
    columns = rows(heads)
    yield Slice(f"{block}.{anatomy.output}", "inputs", columns, len(columns) * anatomy.width)


def _base(network: nn.Module, path: str) -> nn.Module:
    module = network.get_submodule(path)
    while hasattr(module, "base_layer"):  # an adapter that is not merged
        module = module.get_submodule("base_layer")
    return module


def _whole(network: nn.Module, path: str) -> Iterator[Slice]:
    """Every matrix under a module, each selected along its shorter side."""

    def whole(path: str, outputs: int, inputs: int, size: int, **kind: bool) -> Slice:
        side: Literal["outputs", "inputs"] = "outputs" if outputs <= inputs else "inputs"
        return Slice(path, side, tuple(range(min(outputs, inputs))), size, **kind)

    module = _base(network, path)
    sizes = {name: shape(weight) for name, weight in module.named_parameters(recurse=False)}
    if is_linear(module):
        yield whole(path, *features(module), sum(map(prod, sizes.values())), bias="bias" in sizes)
        return
    for name, size in sizes.items():
        if len(size) < 2:
            raise InputError(f"A LoRA cannot hold an update of {path}.{name}. Use --mlps 0.")
        outputs, inputs = size[:-3:-1] if getattr(module, "is_transposed", False) else size[-2:]
        yield whole(f"{path}.{name}", outputs, inputs, prod(size), bare=True)
    for name, _ in module.named_children():
        yield from _whole(network, f"{path}.{name}")
