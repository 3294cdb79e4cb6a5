"""What a training run would tune and take, from the model's config alone."""

from pathlib import Path

import pandas as pd
import torch

from tracetune.model.anatomy import find_anatomy
from tracetune.model.loading import load_skeleton
from tracetune.settings import Dtype, Recipe
from tracetune.tuning.footprint import estimate_footprint
from tracetune.tuning.mask import Mask
from tracetune.tuning.methods import plan_tuning

_PREFIX, _QUESTION, _REPLY = 300, 25, 50
"""The lengths in tokens that the estimate assumes."""


def dry_run(
    name: str | Path, mask: Mask | None, recipe: Recipe, dtype: Dtype = "auto"
) -> pd.DataFrame:
    """Without a mask, assume the costliest one: 32 heads that share no keys, and one MLP."""
    network = load_skeleton(name)
    anatomy = find_anatomy(network)
    if mask is None:
        size = anatomy.heads // anatomy.kv_heads
        heads = [(layer, head) for head in range(anatomy.heads) for layer in range(anatomy.layers)]
        mask = Mask(tuple(sorted(heads, key=lambda at: at[1] % size)[:32]), (anatomy.layers - 1,))
    tuning = plan_tuning(network, anatomy, mask, recipe)
    precision = torch.float32 if dtype == "float32" else torch.bfloat16
    cost = estimate_footprint(network, anatomy, tuning, precision, recipe.gradient_checkpointing)
    questions = recipe.micro_batch_size or recipe.batch_size
    activations = cost.activations(_PREFIX + questions * (_QUESTION + _REPLY), questions * _REPLY)
    sizes = {
        f"frozen weights in {precision} (ZeRO-3 splits these)": cost.weights,
        "tuned weights, gradients and optimizer (ZeRO-2 and 3 split these)": cost.optimizer,
        f"activations of {questions} questions after {_PREFIX} shared tokens": activations,
    }
    if dtype == "auto" and network.dtype != precision and cost.weights:
        published = sum(weight.nbytes for weight in network.parameters())
        sizes[f"the weights as published, in {network.dtype} (not under DeepSpeed)"] = published
    sizes["total on one process"] = sum(sizes.values())
    rows = [("tuned parameters", f"{tuning.parameters:,}")]
    rows += [(what, f"{size / 1e9:.1f} GB") for what, size in sizes.items()]
    return pd.DataFrame(rows, columns=["estimate", "size"])
