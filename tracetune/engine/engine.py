"""Run these branches, with these edits on each, and return these readings."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.engine.branch import Branch, Frozen, Site
from tracetune.engine.forward import Entry, Pass
from tracetune.engine.layout import Layout, Plan, check_site
from tracetune.engine.memory import KeysValues, Memory
from tracetune.engine.tree import Tree
from tracetune.model.device import free_memory
from tracetune.model.kernels import Kernels, replaced
from tracetune.model.model import Model
from tracetune.model.tokens import Tokens
from tracetune.progress import say

type Readings = tuple[Float[Tensor, "position width"], ...]
"""One branch's readings, a tensor for each site."""

_LOGIT_ROWS = 128
_CPU_MEMORY = 2**30
_CPU_ROWS, _CPU_STREAM = 2048, 2**21
"""Passes with more rows, or more numbers in the stream, outgrow the cache and are no faster."""


class Engine:
    """Computes each distinct prefix once, within a call and from one call to the next.

    It keeps the last shared prefix's keys and values, so make a new engine after the weights
    change. While weights get gradients it keeps nothing, and the prefix's gradient flows.
    """

    def __init__(
        self,
        model: Model,
        *,
        memory: int | None = None,
        rows: int | None = None,
        checkpointing: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`memory` is a budget in bytes, from which the most `rows` in a pass follow by default.

        `dtype` is that of all its products. By default it follows the work: the model's fast one
        in `generate`, and otherwise its one for analysis.
        """
        self.model, self.checkpointing = model, checkpointing
        self.dtype, self._given_dtype = dtype or model.precision.analysis, dtype
        self.kernels = Kernels(self.dtype, free_memory(model.device) // 3)
        self.memory = memory or _spare_memory(model.device)
        self.rows = rows or _rows_within(model, self.memory)
        self.final = Site("resid_post", model.anatomy.layers - 1)
        self._prefix_tokens: list[int] = []
        self._prefix: dict[int, KeysValues] = {}

    def run(
        self,
        branches: Iterable[Branch],
        sites: Sequence[Site] | None = None,
        frozen: Frozen = "nothing",
    ) -> Readings:
        """For each site, the readings of all the branches, one after another."""
        passes = [readings for readings, _ in self._passes(branches, sites, frozen)]
        return tuple(map(_joined, zip(*passes, strict=True)))

    def stream(
        self,
        branches: Iterable[Branch],
        sites: Sequence[Site] | None = None,
        frozen: Frozen = "nothing",
    ) -> Iterator[Readings]:
        """Each branch's readings in turn, in bounded memory.

        The default site is the last residual stream, which `Model.logits` takes. The `frozen`
        parts of an edited branch keep their unedited outputs, unless they are edited themselves.
        """
        for readings, counts in self._passes(branches, sites, frozen):
            yield from zip(*(reading.split(counts) for reading in readings), strict=True)

    def next_logits(self, texts: Iterable[Tokens]) -> Iterator[Float[Tensor, " vocabulary"]]:
        """The logits that follow each text."""
        for (finals,), _ in self._passes(map(Branch, texts), None, "nothing"):
            for rows in finals.split(_LOGIT_ROWS):
                yield from self.model.logits(rows)

    @cached_property
    def decoder(self) -> "Engine":
        """The engine that generates for this one."""
        dtype = self._given_dtype or self.model.precision.fast
        return Engine(self.model, memory=self.memory, rows=self.rows, dtype=dtype)

    def forward(
        self,
        plan: Plan,
        memory: Memory,
        sites: Sequence[Site],
        frozen: Frozen = "nothing",
        entry: Entry | None = None,
    ) -> list[Float[Tensor, "reading width"]]:
        """One pass, which its caller has laid out."""
        options = frozen, self.checkpointing, entry
        with self._autocast():
            return Pass(self.model, self.kernels, plan, memory, sites, *options).run()

    def unembed(self, finals: Float[Tensor, "row width"]) -> Float[Tensor, "row vocabulary"]:
        """The logits, in this engine's precision."""
        head = self.model.network.get_output_embeddings()
        with self._autocast(), replaced(self.kernels.of(head)):
            return self.model.unembed(finals)

    def start(self, blocks: int) -> tuple[Tree, dict[int, KeysValues]]:
        """A tree that holds the remembered prefix, if that can serve a pass of so many blocks."""
        if self._training() or len(self._prefix) < blocks:
            return Tree(), {}
        return Tree(self._prefix_tokens), self._prefix

    def remember(self, tree: Tree, memory: Memory) -> None:
        """Keep the trunk of the pass that has just run."""
        if memory.trunk and not self._training() and not self.model.anatomy.headless:
            self._prefix_tokens = [tree.tokens[row] for row in tree.trunk]
            self._prefix = {at: (k.detach(), v.detach()) for at, (k, v) in memory.trunk.items()}

    def shrink(self, failed: int) -> None:
        """A pass of so many rows ran out of memory, so take at most half as many from now on."""
        self.rows, self.memory = max(1, min(self.rows, failed) // 2), max(1, self.memory // 2)
        say(f"Memory ran out. Going on with passes of {self.rows} tokens.")

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def _has_room(self, size: int, taken: list[Branch], branch: Branch) -> bool:
        """A pass may run over to finish a text's branches, which saves running it again."""
        same_text = bool(taken) and taken[-1].tokens == branch.tokens
        return size < self.rows * (2 if same_text else 1)

    def _training(self) -> bool:
        weights = self.model.network.parameters()
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)

    def _passes(
        self, branches: Iterable[Branch], sites: Sequence[Site] | None, frozen: Frozen
    ) -> Iterator[tuple[list[Tensor], list[int]]]:
        sites = sites or [self.final]
        for site in sites:
            check_site(self.model, site)
        waiting = iter(branches)
        following = next(waiting, None)
        while following:
            tree, prefix = self.start(max(site.blocks_needed for site in sites))
            layout, memory, taken = Layout(self.model, tree), Memory(prefix), list[Branch]()
            while following and self._has_room(layout.size, taken, following):
                layout.add(following)
                taken.append(following)
                following = next(waiting, None)
            plan = layout.plan()
            try:
                readings = self.forward(plan, memory, sites, frozen)
            except torch.OutOfMemoryError:
                if len(taken) == 1 or self._training():
                    raise
                self.shrink(layout.size)
                waiting = chain(taken, [following] if following else [], waiting)
                following = next(waiting)
                continue
            self.remember(tree, memory)
            yield readings, plan.counts


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Attention patterns are as wide as the longest text of their own pass."""
    width = max(part.shape[-1] for part in parts)
    return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[-1])) for part in parts])


def _spare_memory(device: torch.device) -> int:
    return free_memory(device) // 3 if device.type == "cuda" else _CPU_MEMORY


def _rows_within(model: Model, memory: int) -> int:
    # At its peak a block holds some 32 residual streams' worth, most of it inside the MLP.
    width = model.anatomy.width
    rows = max(1, memory // (32 * 4 * width))
    return min(rows, _CPU_ROWS, _CPU_STREAM // width) if model.device.type == "cpu" else rows
