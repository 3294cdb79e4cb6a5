"""Estimating the memory that training takes, without loading weights."""

from dataclasses import dataclass
from math import prod

import torch
from transformers import PreTrainedModel

from tracetune.model.anatomy import Anatomy
from tracetune.tuning.methods import Tuning
from tracetune.tuning.slices import shape


@dataclass(frozen=True)
class Footprint:
    """In bytes, on one process without ZeRO."""

    weights: int
    optimizer: int
    """The tuned parameters in float32, their gradients, and AdamW's two moments."""
    per_token: int
    """The activations that the backward pass needs."""
    per_target: int
    """The logits of a token that the loss falls on."""

    def activations(self, tokens: int, targets: int) -> int:
        return tokens * self.per_token + targets * self.per_target


def estimate_footprint(
    network: PreTrainedModel,
    anatomy: Anatomy,
    tuning: Tuning,
    dtype: torch.dtype,
    checkpointing: bool,
) -> Footprint:
    parameters = sum(prod(shape(weight)) for weight in network.parameters())
    # A block keeps some 24 residual streams' worth, and as many again for weights' gradients.
    block = (24 if tuning.slices else 40) * anatomy.width
    lowest = min(
        (int(p.removeprefix(anatomy.blocks).split(".")[1]) for p in tuning.ranks), default=0
    )
    layers = anatomy.layers - lowest
    kept = layers * anatomy.width + 2 * block if checkpointing else layers * block
    return Footprint(
        weights=parameters * dtype.itemsize if tuning.ranks else 0,
        optimizer=16 * tuning.parameters,
        per_token=kept * dtype.itemsize,
        per_target=6 * shape(network.get_output_embeddings().weight)[0],
    )
