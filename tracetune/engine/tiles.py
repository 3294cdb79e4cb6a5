"""Batching a tree's segments into rectangles for attention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tracetune.engine.tree import Segment

type Rule = Callable[[int, int, Tensor, Tensor], Tensor]
"""A transformers mask function: may a query position see a key position?"""

type Biases = tuple[
    Float[Tensor, "segment query*head trunk"] | None, Float[Tensor, "segment query*head key"]
]
"""Of the trunk, if any of it is hidden, and of a segment's own keys."""

_LONGEST_SEGMENT = 256
"""Longer ones are cut, so that early queries skip the keys after them."""
_MOST_SCORES = {"cpu": 2**17}
"""The query-key pairs in one tile, so that its scores stay in the cache. A GPU takes 2**20."""
_KEY_MULTIPLE = 8
"""Keys are padded to a multiple of this, because the CPU builds a kernel for each new shape."""
_FREE_PADDING = 2**12
"""The query-key pairs that cost about as much as one more tile does."""
_CONTEXT, _PADDING = -1, -2


@dataclass(frozen=True, eq=False)
class Tile:
    """Segments of similar shape, padded to one. Those that start early come first."""

    trunk: int
    """How many rows of the trunk precede `keys`: all of them, or none."""
    depths: list[int]
    queries: Int[Tensor, "segment query"]
    outputs: Int[Tensor, "segment query"]
    """One more than `queries`, and 0 for padding."""
    keys: Int[Tensor, "segment key"]
    query_positions: Int[Tensor, "segment query 1"]
    key_positions: Int[Tensor, "segment 1 key"]
    related: Bool[Tensor, "segment query key"]
    _biases: dict[Rule, Biases] = field(default_factory=dict)

    def biases(self, rule: Rule, heads: int, dtype: torch.dtype) -> Biases:
        """What to add to the scores under a layer's rule: minus infinity for a hidden key."""

        def bias(seen: Tensor) -> Tensor:
            return torch.where(seen, 0.0, -torch.inf).to(dtype).repeat_interleave(heads, 1)

        if rule not in self._biases:
            trunk = rule(0, 0, self.query_positions, torch.arange(self.trunk).to(self.keys))
            own = rule(0, 0, self.query_positions, self.key_positions) & self.related
            self._biases[rule] = None if trunk.all() else bias(trunk), bias(own)
        return self._biases[rule]


def make_tiles(
    segments: list[Segment], trunk: int, done: int, positions: list[int], device: torch.device
) -> list[Tile]:
    """`trunk` rows precede all the texts; `done` rows precede the pass; each row has a position."""
    pieces = [piece for segment in segments for piece in _cut(segment, trunk)]
    within = [piece for piece in pieces if len(piece.context) < trunk]
    beyond = [piece for piece in pieces if len(piece.context) >= trunk]
    table = np.array(positions)
    return [
        _tile(batch, skip, done, table, device)
        for skip, part in ((0, within), (trunk, beyond))
        for batch in _batches(part, _MOST_SCORES.get(device.type, 2**20))
    ]


def _cut(segment: Segment, trunk: int) -> Iterator[Segment]:
    context, rows, copies, depth = segment
    if copies > 1 or len(rows) == 1:
        yield segment
        return
    past_trunk = min(max(trunk - len(context), 0), len(rows))
    cuts = [
        *range(0, past_trunk, _LONGEST_SEGMENT),
        *range(past_trunk, len(rows), _LONGEST_SEGMENT),
    ]
    for start, stop in pairwise([*cuts, len(rows)]):
        yield Segment([*context, *rows[:start]], rows[start:stop], 1, depth)


def _batches(segments: list[Segment], most: int) -> Iterator[list[Segment]]:
    batch: list[Segment] = []
    needed = widest = 0
    for segment in sorted(segments, key=lambda s: (len(s.rows), len(s.context))):
        queries, keys = len(segment.rows), len(segment.context) + len(segment.rows)
        padded = (len(batch) + 1) * queries * max(widest, keys)
        if batch and padded > min(1.2 * (needed + queries * keys) + _FREE_PADDING, most):
            yield batch
            batch, needed, widest = [], 0, 0
        batch.append(segment)
        needed, widest = needed + queries * keys, max(widest, keys)
    if batch:
        yield batch


def _tile(
    segments: list[Segment], trunk: int, done: int, positions: np.ndarray, device: torch.device
) -> Tile:
    segments = sorted(segments, key=lambda segment: segment.depth)
    first, count, copies, context = np.array(
        [(s.rows.start, len(s.rows), s.copies, len(s.context) - trunk) for s in segments]
    ).T[..., None]
    length = count // copies

    slots = np.arange(count.max())
    own = np.minimum(slots, count - 1)  # padding repeats the last query, so that it sees some key
    widest = math.ceil((context + count).max() / _KEY_MULTIPLE) * _KEY_MULTIPLE
    offsets = np.arange(widest) - context
    key_copy = np.where(
        offsets < 0, _CONTEXT, np.where(offsets < count, offsets // length, _PADDING)
    )
    keys = first + np.clip(offsets, 0, count - 1)
    keys[offsets < 0] = [row for segment in segments for row in segment.context[trunk:]]
    related = (key_copy[:, None] == _CONTEXT) | (key_copy[:, None] == (own // length)[..., None])

    arrays = {
        "queries": first + own - done,
        "outputs": np.where(slots < count, first + own - done + 1, 0),
        "keys": keys,
        "query_positions": positions[first + own][..., None],
        "key_positions": positions[keys][:, None],
        "related": related,
    }
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return Tile(trunk, [segment.depth for segment in segments], **tensors, _biases={})
