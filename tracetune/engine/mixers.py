"""The plain path for a mixer other than attention, which has to see each text whole."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tracetune.engine.layout import Plan

_MOST_TOKENS = 8192
"""In one call of the mixer, which bounds its memory."""


def unshared(
    plan: Plan,
    forward: Callable[..., Tensor],
    hidden_states: Float[Tensor, "1 row width"],
    **_: Any,
) -> Float[Tensor, "1 row width"]:
    """Run a causal mixer on the texts as a batch, padded on the right, and return the rows."""
    stream = hidden_states[0]
    texts = [(context, own) for context, own in _texts(plan) if own.start < len(stream)]
    size = max(1, _MOST_TOKENS // max(len(context) + len(own) for context, own in texts))
    mixed = []
    for start in range(0, len(texts), size):
        batch = texts[start : start + size]
        rows = pad_sequence([torch.tensor([*c, *own]) for c, own in batch], batch_first=True)
        outputs = forward(stream[rows.to(stream.device)])
        mixed += [out[len(c) :][: len(own)] for out, (c, own) in zip(outputs, batch, strict=True)]
    return torch.cat(mixed)[None]


def _texts(plan: Plan) -> Iterator[tuple[list[int], range]]:
    """Each run of rows in order, after its context."""
    for context, rows, copies, _ in plan.segments:
        length = len(rows) // copies
        for start in range(0, len(rows), length):
            yield context, rows[start : start + length]
