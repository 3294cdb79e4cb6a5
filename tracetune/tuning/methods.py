"""Making a model trainable: the mask's slices, an ordinary LoRA, or every weight.

A slice is exactly a LoRA of which one factor is a fixed 0/1 selector. Nothing else is trainable,
so weight decay and ZeRO cannot touch any other weight, and plain PEFT loads the result.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.layer import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from tracetune.errors import InputError
from tracetune.model.anatomy import Anatomy
from tracetune.model.upcasting import is_linear
from tracetune.settings import Recipe
from tracetune.tuning.mask import Mask
from tracetune.tuning.slices import Slice, count_parameters, features, find_slices, shape


@dataclass(frozen=True)
class Tuning:
    """What a recipe tunes in a network. Working this out needs no weights."""

    parameters: int
    slices: list[Slice]
    ranks: dict[str, int]
    """The rank of the LoRA on each path. It is empty when every weight is tuned."""
    mask: Mask | None


def plan_tuning(network: nn.Module, anatomy: Anatomy, mask: Mask | None, recipe: Recipe) -> Tuning:
    if recipe.method == "sft":
        return Tuning(sum(torch.Size(shape(p)).numel() for p in network.parameters()), [], {}, None)
    if recipe.method == "lora" and recipe.lora_rank:
        return _lora(network, anatomy, rank=recipe.lora_rank)
    if mask is None:
        raise InputError(
            f"--method {recipe.method} needs a --mask. `tracetune analyze mask` makes one."
        )
    if (recipe.heads or 0) > len(mask.heads) or (recipe.mlps or 0) > len(mask.mlps):
        raise InputError(
            f"The mask has {len(mask.heads)} heads and {len(mask.mlps)} MLPs. "
            "Lower --heads and --mlps, or make a larger mask."
        )
    mask = replace(mask, heads=mask.heads[: recipe.heads], mlps=mask.mlps[: recipe.mlps])
    parameters = count_parameters(network, anatomy, mask, recipe.freeze_kv)
    if not parameters:
        raise InputError("The mask leaves nothing to tune. Keep at least one head or MLP.")
    if recipe.method == "lora":
        return _lora(network, anatomy, budget=parameters)
    slices = find_slices(network, anatomy, mask, recipe.freeze_kv)
    return Tuning(parameters, slices, {part.path: len(part.index) for part in slices}, mask)


def attach(network: nn.Module, tuning: Tuning, float32: bool = True) -> PeftModel | None:
    """Make the tuned parameters trainable, in place, and in `float32` whatever the model is in."""
    if not tuning.ranks:
        for parameter in network.parameters():
            parameter.data = parameter.data.float() if float32 else parameter.data
            parameter.requires_grad_()
        return None
    tuned = get_peft_model(network, _config(network, tuning), autocast_adapter_dtype=float32)
    layers = {}
    for name, module in network.named_modules():
        if isinstance(module, LoraLayer):
            path = [name.replace(".base_layer", ""), getattr(module, "parameter_name", "")]
            layers[".".join(filter(None, path))] = module
    for part in tuning.slices:
        _select(layers[part.path], part)
    return tuned.eval()


def _lora(network: nn.Module, anatomy: Anatomy, rank: int = 0, budget: int = 0) -> Tuning:
    blocks = network.get_submodule(anatomy.blocks).named_modules(prefix=anatomy.blocks)
    costs = {path: sum(features(module)) for path, module in blocks if is_linear(module)}
    ranks = dict.fromkeys(costs, rank or budget // sum(costs.values()))
    spent = sum(ranks[path] * cost for path, cost in costs.items())
    for path, cost in reversed(costs.items()):  # the remainder buys the last layers one more
        if spent + cost / 2 <= budget:
            ranks[path], spent = ranks[path] + 1, spent + cost
    return Tuning(spent, [], {path: rank for path, rank in ranks.items() if rank}, None)


def _config(network: nn.Module, tuning: Tuning) -> LoraConfig:
    bare = [part.path for part in tuning.slices if part.bare]
    modules = {path: network.get_submodule(path) for path in tuning.ranks if path not in bare}
    bias = any(part.bias for part in tuning.slices)
    if bias and (bare or any(module.bias is None for module in modules.values())):
        raise InputError(
            "PEFT cannot hold this MLP's biases beside layers that have none. "
            "Tune with --heads 0 or --mlps 0."
        )
    pattern = {re.escape(path): rank for path, rank in tuning.ranks.items()}
    return LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=list(modules),
        target_parameters=bare or None,
        rank_pattern=pattern,
        alpha_pattern=dict(pattern),  # so that each update is scaled by 1
        lora_bias=bias,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in modules.values()),
    )


@torch.no_grad()
def _select(layer: Any, part: Slice) -> None:
    a, b = layer.lora_A["default"], layer.lora_B["default"]
    experts, ranks = getattr(layer, "num_experts", 1), torch.arange(len(part.index))
    a.weight.zero_()
    b.weight.zero_()
    # PEFT stacks experts first in A, and last in B.
    if part.side == "inputs":
        a.weight.view(experts, len(ranks), -1)[:, ranks, list(part.index)] = 1
        a.weight.requires_grad_(False)
    else:
        b.weight.view(-1, len(ranks), experts)[list(part.index), ranks] = 1
        b.weight.requires_grad_(False)
    if b.bias is not None:
        b.bias.zero_().requires_grad_(part.bias)
