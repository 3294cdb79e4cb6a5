"""Attention over a tree: each row sees the trunk and its own branch, and nothing else.

transformers calls this through `AttentionInterface`. The matching mask interface hands over the
family's own mask function, so sliding windows hold without the engine knowing of them.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tracetune.engine.layout import Plan
from tracetune.engine.memory import KeysValues, Memory
from tracetune.engine.tiles import Rule, Tile
from tracetune.errors import InputError
from tracetune.model.linear import batched_linear

IMPLEMENTATION = "tracetune"

_FUSED_FROM = 16
"""With this many queries a segment, the fused kernel repays copying the trunk for each."""
_MOST_KEPT_KEYS = 1024
"""With more keys, the scores that a backward pass needs would take too much memory."""

type Queries = Float[Tensor, "kv_head segment query*head width"]


@dataclass(frozen=True)
class MaskRule:
    """What the model passes to its blocks in place of a mask."""

    rule: Rule


@dataclass(frozen=True)
class TreeAttention:
    """One layer's attention in one pass. It reaches the attention module as its mask."""

    plan: Plan
    memory: Memory
    layer: int
    rule: Rule
    variants: bool
    """Whether edited rows attend, or only the clean ones."""
    on_pattern: Callable[[Tensor], None] | None = None

    def __call__(
        self,
        query: Float[Tensor, "head row width"],
        key: Float[Tensor, "kv_head row width"],
        value: Float[Tensor, "kv_head row width"],
        scale: float,
        cap: float | None,
    ) -> Float[Tensor, "row head width"]:
        heads, rows, width = query.shape
        keys, values = self.memory.recall(self.layer, key, value, self.plan.twins)
        trunk = self.memory.select_trunk(self.layer, keys, values, self.plan.trunk)

        query = query.transpose(0, 1)
        if self.on_pattern:
            self.on_pattern(self._pattern(query, keys, scale, cap))
        output = query.new_empty(1 + rows, heads, width)  # padding is written to row 0
        for tile in self.plan.tiles:
            live = bisect_right(tile.depths, self.layer if self.variants else -1)
            if live:
                mixed = self._attend(tile, live, query, keys, values, trunk, scale, cap)
                index = tile.outputs[:live].flatten().to(query.device)
                output.index_copy_(0, index, mixed.to(output.dtype))
        return output[1:]

    def _pattern(
        self, query: Tensor, keys: Tensor, scale: float, cap: float | None
    ) -> Float[Tensor, "reading head token"]:
        plan = self.plan
        if plan.texts is None:
            raise InputError("Attention patterns are read in a call whose branches have no edits.")
        longest, patterns = max(map(len, plan.texts)), []
        for text, read in zip(plan.texts, plan.read.split(plan.counts), strict=True):
            q = query[read.to(query.device)].unflatten(1, (len(keys), -1))
            scores = torch.einsum("rghw,gtw->rght", q, keys[:, text]).flatten(1, 2).float() * scale
            at = plan.positions[read][:, None, None]
            seen = self.rule(0, 0, at, torch.arange(len(text), device=at.device)).to(q.device)
            weights = _capped(scores, cap).masked_fill(~seen, -torch.inf).softmax(-1)
            patterns.append(nn.functional.pad(weights, (0, longest - len(text))))
        return torch.cat(patterns)

    def _attend(
        self,
        tile: Tile,
        live: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        trunk: tuple[Tensor, Tensor],
        scale: float,
        cap: float | None,
    ) -> Float[Tensor, "query head width"]:
        device, (groups, _, width) = query.device, keys.shape
        count = tile.queries.shape[1]
        # The heads that share a key-value head become more queries of it.
        q = query.index_select(0, tile.queries[:live].flatten().to(device))
        q = q.view(live, count, groups, -1, width).permute(2, 0, 1, 3, 4).flatten(2, 3)
        own = tile.keys[:live].flatten().to(device)
        k, v = (x.view(groups, live, -1, width) for x in _select(keys, values, own))
        trunk_bias, bias = tile.biases(self.rule, q.shape[2] // count, q.dtype)
        trunk_bias = None if trunk_bias is None else trunk_bias[None, :live].to(device)
        parts = (
            _Keys(trunk[0][:, : tile.trunk], trunk[1][:, : tile.trunk], trunk_bias),
            _Keys(k, v, bias[None, :live].to(device)),
        )
        # The fused kernel has no soft-cap. On the CPU it is slower, but it keeps no scores.
        keeps_many = q.requires_grad and tile.trunk + k.shape[2] > _MOST_KEPT_KEYS
        if count >= _FUSED_FROM and cap is None and (keeps_many or not q.is_cpu):
            mixed = _fused(q, *parts, scale)
        else:
            mixed = _explicit(q.contiguous() * scale, *parts, cap)
        return mixed.reshape(groups, live * count, -1, width).transpose(0, 1).flatten(1, 2)


class _Keys(NamedTuple):
    """The trunk's, or each segment's own, with their values and what to add to their scores."""

    keys: Tensor
    values: Tensor
    bias: Tensor | None

    def biased(self, scores: Tensor) -> Tensor:
        return scores if self.bias is None else scores + self.bias


def _fused(q: Queries, trunk: _Keys, own: _Keys, scale: float) -> Queries:
    k, v, bias = own
    if length := trunk.keys.shape[1]:
        k = torch.cat([trunk.keys[:, None].expand(-1, q.shape[1], -1, -1), k], 2)
        v = torch.cat([trunk.values[:, None].expand(-1, q.shape[1], -1, -1), v], 2)
        sizes = (trunk, length), (own, own.keys.shape[2])
        bias = torch.cat([part.biased(q.new_zeros(1, *q.shape[1:3], n)) for part, n in sizes], -1)
    return nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def _explicit(q: Queries, trunk: _Keys, own: _Keys, cap: float | None) -> Queries:
    """All the segments meet the trunk in one product, so it is never copied."""
    scores = own.biased(_capped(q @ own.keys.mT, cap))
    if not (length := trunk.keys.shape[1]):
        return scores.softmax(-1).to(q.dtype) @ own.values
    shared = batched_linear(q.flatten(1, 2), trunk.keys).view(*q.shape[:3], length)
    weights = torch.cat([trunk.biased(_capped(shared, cap)), scores], -1).softmax(-1).to(q.dtype)
    on_trunk, on_own = weights.split([length, scores.shape[-1]], -1)
    from_trunk = batched_linear(on_trunk.flatten(1, 2), trunk.values.mT)
    return from_trunk.view(q.shape) + on_own @ own.values


def _select(keys: Tensor, values: Tensor, rows: Int[Tensor, " row"]) -> KeysValues:
    """As `index_select(1, rows)`, which on the CPU is faster along the first axis."""
    groups, length, width = keys.shape
    index = (torch.arange(0, groups * length, length, device=keys.device)[:, None] + rows).flatten()
    keys, values = (x.flatten(0, 1).index_select(0, index) for x in (keys, values))
    return keys.view(groups, len(rows), width), values.view(groups, len(rows), width)


def _capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else torch.tanh(scores / cap) * cap


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: TreeAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    for name, extra in extras.items():
        if isinstance(extra, Tensor) and name != "position_ids":
            raise ValueError(f"its attention has a further term, {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attention_mask(query[0], key[0], value[0], scale, softcap)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda mask_function, **_: MaskRule(mask_function))
