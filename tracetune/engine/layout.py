"""Laying branches out as the rows of one pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tracetune.engine.branch import SITE_KINDS, Branch, Edit, Site, Source
from tracetune.engine.tiles import Tile, make_tiles
from tracetune.engine.tree import Segment, Tree
from tracetune.errors import InputError
from tracetune.model.model import Model
from tracetune.model.tokens import Tokens, shared_length

_ROWS_PER_GROUP = 32
"""Variants of one text attend together in groups of this size, to gather their context once."""


@dataclass(frozen=True)
class Patch:
    """Edits at one site that one call can apply. They index rows, or the heads of rows."""

    index: Int[Tensor, " edit"]
    width: int | None
    sources: Int[Tensor, " edit"] | None
    values: Float[Tensor, "edit width"] | None
    combine: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        cells = rows.reshape(-1, self.width or rows.shape[-1])
        index = self.index.to(rows.device)
        old = cells[index]
        if self.sources is not None:
            values = cells[self.sources.to(rows.device)]
        else:
            values = torch.zeros_like(old) if self.values is None else self.values.to(old.device)
        new = self.combine(old, values).to(old.dtype)
        return cells.index_copy(0, index, new).view(rows.shape)


@dataclass(frozen=True)
class Plan:
    """One pass. Clean rows come first, then edited variants in the order in which they start."""

    tokens: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]
    twins: Int[Tensor, " row"]
    """The clean row that each row equals until it starts."""
    clean: int
    live: list[int]
    """How many rows exist at each depth."""
    trunk: list[int]
    tiles: list[Tile]
    patches: dict[Site, list[Patch]]
    read: Int[Tensor, " reading"]
    texts: list[list[int]] | None
    """For each branch, the rows of its whole text. There are none if any branch is edited."""
    counts: list[int]
    """How many readings each branch has."""
    segments: list[Segment]


class Rows(NamedTuple):
    """Of a text that is being decoded: its own, and those of the same tokens without edits."""

    own: list[int]
    clean: list[int]


@dataclass
class _Cohort:
    """Edited branches of one text that start at the same depth and position."""

    path: list[int]
    members: list[tuple[int, Branch]] = field(default_factory=list)


class Layout:
    """Collects branches until they fill a pass."""

    def __init__(self, model: Model, tree: Tree) -> None:
        self.model, self.tree = model, tree
        self.reads: list[list[int]] = []
        self._texts: list[list[int]] = []
        self._paths: dict[tuple[Tokens, int, int], list[int]] = {}
        self._cohorts: dict[tuple[int, int, int], _Cohort] = {}
        self._variant_rows = 0
        self._edits: list[tuple[int, Edit]] = []
        self._variants: list[int] = []
        self._own_rows: dict[int, tuple[list[int], range]] = {}

    @property
    def size(self) -> int:
        return self.tree.pending + self._variant_rows

    def add(self, branch: Branch) -> None:
        read = [_absolute(position, branch.tokens) for position in branch.read]
        edited = [_absolute(edit.position, branch.tokens) for edit in branch.edits]
        path = self._path(branch.tokens, min(read + edited), max(read))
        if edited:
            if max(edited) > max(read):
                raise InputError("An edit after the last position read would do nothing.")
            start, depth = min(edited), min(edit.site.depth for edit in branch.edits)
            cohort = self._cohorts.setdefault((depth, start, path[-1]), _Cohort(path))
            cohort.members.append((len(self.reads), branch))
            self._variant_rows += len(path) - start
        for edit in branch.edits:
            self._prepare(edit)
        self.reads.append([path[position] for position in read])
        self._texts.append(path)

    def add_next(self, branch: Branch, rows: Rows, depth: int | None) -> None:
        """Continue a text by the branch's last token, which its edits are at, and read that.

        Below block `depth` it shares the work of the unedited text. With None, it shares nothing.
        """
        token, length = branch.tokens[-1:], len(rows.own)
        if depth is None:
            path = self.tree.add(token, length, rows.own, shared=False)
            self._edits += [(path[-1], edit) for edit in branch.edits]
        else:
            path = self.tree.add(token, shared_length(*rows), rows.clean)
            cohort = _Cohort([*rows.own, path[-1]], [(len(self.reads), branch)])
            self._cohorts[depth, length, -1 - len(self.reads)] = cohort
            self._variant_rows += 1
        for edit in branch.edits:
            self._prepare(edit)
        self.reads.append([path[-1]])
        self._texts.append(path)

    def plan(self) -> Plan:
        tree, device = self.tree, self.model.device
        twins = list(range(len(tree.tokens)))
        segments = list(tree.segments)
        starting = [0] * (self.model.anatomy.layers + 1)
        edits = list(self._edits)
        for (depth, start, _), cohort in sorted(self._cohorts.items()):
            context, own = cohort.path[:start], cohort.path[start:]
            group = max(1, _ROWS_PER_GROUP // len(own))
            for done in range(0, len(cohort.members), group):
                members, first = cohort.members[done : done + group], len(twins)
                for index, branch in members:
                    shift, length = len(twins) - start, len(branch.tokens)
                    edits += [(shift + edit.position % length, edit) for edit in branch.edits]
                    for at, position in enumerate(branch.read):
                        if position % length >= start:
                            self.reads[index][at] = shift + position % length
                    self._own_rows[index] = context, range(len(twins), len(twins) + len(own))
                    twins += own
                segments.append(Segment(context, range(first, len(twins)), len(members), depth))
            starting[depth] += len(own) * len(cohort.members)

        def numbers(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        pending, self._variants = twins[tree.done :], twins[len(tree.tokens) :]
        positions = tree.positions + [tree.positions[row] for row in self._variants]
        return Plan(
            tokens=numbers([tree.tokens[row] for row in pending]),
            positions=numbers(positions[tree.done :]),
            twins=numbers(pending) - tree.done,
            clean=tree.pending,
            live=[tree.pending + started for started in accumulate(starting)],
            trunk=tree.trunk,
            tiles=make_tiles(segments, len(tree.trunk), tree.done, positions, device),
            patches=self._patches(edits),
            read=numbers([row for rows in self.reads for row in rows]) - tree.done,
            texts=None if self._cohorts else self._texts,
            counts=[len(rows) for rows in self.reads],
            segments=segments,
        )

    def finish(self) -> list[Rows]:
        """Once the plan has run and its keys and values are kept: the rows of each text."""
        self.tree.mark_done(self._variants)
        texts = [Rows(path, path) for path in self._texts]
        for index, (context, own) in self._own_rows.items():
            texts[index] = Rows([*context, *own], texts[index].clean)
        return texts

    def _path(self, tokens: Tokens, touched: int, last: int) -> list[int]:
        key = (tokens, touched, last)
        if (path := self._paths.get(key)) is None:
            self.model.require_room(last + 1)
            path = self._paths[key] = self.tree.add(tokens[: last + 1], touched)
        return path

    def _source(self, source: Source) -> int:
        position = _absolute(source.position, source.tokens)
        return self._path(source.tokens, position, position)[-1]

    def _prepare(self, edit: Edit) -> None:
        anatomy = self.model.anatomy
        check_site(self.model, edit.site, SITE_KINDS)
        if isinstance(edit.value, Source):
            self._source(edit.value)
        if edit.head is not None and not (edit.site.kind == "z" and 0 <= edit.head < anatomy.heads):
            raise InputError(
                f"Cannot edit head {edit.head} at {edit.site}: "
                f"heads 0 to {anatomy.heads - 1} are at the 'z' sites."
            )

    def _patches(self, edits: list[tuple[int, Edit]]) -> dict[Site, list[Patch]]:
        batches = defaultdict(list)
        earlier: Counter[tuple[Site, int]] = Counter()
        for row, edit in edits:
            # A row's edits at one site take turns, so that each sees the one before it.
            turn = earlier[edit.site, row]
            earlier[edit.site, row] += 1
            value = edit.value.shape if isinstance(edit.value, Tensor) else type(edit.value)
            batches[turn, edit.site, edit.combine, edit.head is None, value].append((row, edit))
        patches = defaultdict(list)
        for (_, site, *_), batch in sorted(batches.items(), key=lambda item: item[0][0]):
            patches[site].append(self._patch(batch))
        return dict(patches)

    def _patch(self, batch: list[tuple[int, Edit]]) -> Patch:
        anatomy, first = self.model.anatomy, batch[0][1]

        def cell(row: int, edit: Edit) -> int:
            row -= self.tree.done
            return row if edit.head is None else row * anatomy.heads + edit.head

        sources = [cell(self._source(e.value), e) for _, e in batch if isinstance(e.value, Source)]
        values = [edit.value for _, edit in batch if isinstance(edit.value, Tensor)]
        return Patch(
            index=torch.tensor([cell(row, edit) for row, edit in batch]),
            width=None if first.head is None else anatomy.head_width,
            sources=torch.tensor(sources) if sources else None,
            values=torch.stack(values) if values else None,
            combine=first.combine,
        )


def check_site(model: Model, site: Site, kinds: Sequence[str] = (*SITE_KINDS, "pattern")) -> None:
    if not 0 <= site.layer < model.anatomy.layers or site.kind not in kinds:
        raise InputError(
            f"There is no {site}: the layers are 0 to {model.anatomy.layers - 1}, "
            f"and the kinds are {', '.join(kinds)}."
        )
    if site.kind in ("z", "pattern"):
        model.anatomy.require_heads(site.layer)


def _absolute(position: int, tokens: Tokens) -> int:
    if not -len(tokens) <= position < len(tokens):
        raise InputError(f"Position {position} lies outside a text of {len(tokens)} tokens.")
    return position % len(tokens)
