"""Distributed alignment search: the subspace of the last token that carries a variable."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tracetune import ranks
from tracetune.cyclic.interchange import LABELS, Pair, draw_pairs, expected
from tracetune.cyclic.problems import Problem, Problems
from tracetune.cyclic.settings import SearchOptions
from tracetune.engine.branch import Branch, Edit, Site
from tracetune.engine.paused import Paused
from tracetune.errors import InputError
from tracetune.evaluation.intervals import proportion
from tracetune.progress import track

type Basis = Float[Tensor, "width rank"]

_VARIANCE, _MOST_COMPONENTS = 0.9, 500


class Search(NamedTuple):
    variable: str
    after: str
    """`attention` or `mlp`."""
    rank: int


@dataclass(frozen=True, eq=False)
class Streams:
    """Each problem's last residual stream within a block, and how to add to it."""

    layer: int
    index: dict[Problem, int]
    rows: dict[str, Float[Tensor, "problem width"]]

    @classmethod
    def of(cls, problems: Problems, wanted: Sequence[Problem], layer: int) -> "Streams":
        sites = [Site("resid_pre", layer), Site("attn_out", layer), Site("resid_post", layer)]
        read = problems.read(wanted, sites, last_only=True).to(problems.engine.model.device)
        before, attention, after = read[:, :, 0].float().unbind(1)
        index = {problem: at for at, problem in enumerate(wanted)}
        return cls(layer, index, {"attention": before + attention, "mlp": after})

    def at(self, after: str, problems: Sequence[Problem]) -> Float[Tensor, "problem width"]:
        return self.rows[after][[self.index[problem] for problem in problems]]

    def site(self, after: str) -> Site:
        return Site("attn_out" if after == "attention" else "resid_post", self.layer)

    def swaps(
        self, after: str, bases: Sequence[Problem], sources: Tensor, basis: Basis
    ) -> list[Edit]:
        """h + QQᵀ(h' − h), at each base's last token."""
        moves = (sources - self.at(after, bases)) @ basis @ basis.T
        return [
            Edit(self.site(after), move, len(base.tokens) - 1, combine=torch.add)
            for base, move in zip(bases, moves.unbind(), strict=True)
        ]

    def within(self, after: str, pairs: Sequence[Pair], basis: Basis) -> list[Edit]:
        bases, sources = zip(*pairs, strict=True)
        return self.swaps(after, bases, self.at(after, sources), basis)


def random_basis(width: int, rank: int, draw: torch.Generator) -> Basis:
    return torch.linalg.qr(torch.randn(width, rank, generator=draw)).Q


def learn_bases(
    problems: Problems,
    streams: Streams,
    searches: Sequence[Search],
    pairs: Sequence[Pair],
    options: SearchOptions,
) -> list[Basis]:
    """All in the same passes. For answers of one token only the last runs, from the edit on."""
    model, draw = problems.engine.model, torch.Generator().manual_seed(options.seed)
    taught = list(dict.fromkeys(problem for pair in pairs for problem in pair))
    axes = {after: _leading_axes(streams.at(after, taught)) for after in streams.rows}
    weights = [_start(*axes[s.after], s.rank, draw).requires_grad_() for s in searches]
    optimizer = torch.optim.Adam(weights, options.lr)
    depth = min(streams.site(search.after).depth for search in searches)
    short = all(len(answer) == 1 for answer in problems.answers.values())
    texts = [problem.tokens for problem in taught]
    paused = Paused(problems.engine, texts if short else [], depth)

    shuffle, size = random.Random(options.seed), options.batch_size
    epochs = [shuffle.sample(pairs, len(pairs)) for _ in range(options.epochs)]
    batches = [order[at : at + size] for order in epochs for at in range(0, len(order), size)]
    for batch in track(batches, "Searching", len(batches)):
        branches, targets = [], list[int]()
        for search, weight in zip(searches, weights, strict=True):
            edits = streams.within(search.after, batch, torch.linalg.qr(weight).Q)
            for (base, source), edit in zip(batch, edits, strict=True):
                answer = problems.answers[expected(problems.task, search.variable, base, source)]
                text = base.tokens + answer[:-1]
                branches.append(Branch(text, (edit,), tuple(range(edit.position, len(text)))))
                targets += answer
        logits = model.logits(paused.run(branches))
        wanted = torch.tensor(targets, device=logits.device)
        loss = torch.nn.functional.cross_entropy(logits, wanted, reduction="sum") / len(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [torch.linalg.qr(weight.detach()).Q for weight in weights]


@torch.no_grad()
def hits(
    problems: Problems, streams: Streams, search: Search, basis: Basis, pairs: Sequence[Pair]
) -> list[bool]:
    edits = streams.within(search.after, pairs, basis)
    prompts = [base.edited(edit) for (base, _), edit in zip(pairs, edits, strict=True)]
    answers = zip(ranks.spread(problems.said, prompts), pairs, strict=True)
    return [said == expected(problems.task, search.variable, *pair) for said, pair in answers]


def search_subspaces(
    problems: Problems, layer: int, options: SearchOptions | None = None
) -> tuple[pd.DataFrame, dict[tuple[str, str], Basis]]:
    """The IIA of each variable, site and rank, and the basis of the rank that validates best.

    Training, validation and test pairs are made of different prompts: 60%, 20% and 20% of them.
    """
    options, anatomy = options or SearchOptions(), problems.engine.model.anatomy
    if not options.ranks or not 0 < min(options.ranks) <= max(options.ranks) <= anatomy.width:
        raise InputError(f"Give --ranks from 1 to {anatomy.width}.")
    streams = Streams.of(problems, problems.correct, layer)
    order = random.Random(options.seed).sample(problems.correct, len(problems.correct))
    fifth, count = len(order) // 5, max(1, options.pairs // 8)
    validation, test = (
        draw_pairs(order[at : at + fifth], count, options.seed) for at in (0, fifth)
    )
    training = draw_pairs(order[2 * fifth :], options.pairs, options.seed)
    places = ["mlp"] if anatomy.parallel else ["attention", "mlp"]
    searches = [Search(*each) for each in product(LABELS, places, sorted(set(options.ranks)))]
    bases = learn_bases(problems, streams, searches, training, options)

    rows, draw, task = [], torch.Generator().manual_seed(options.seed), problems.task
    for search, basis in zip(searches, bases, strict=True):
        control = random_basis(anatomy.width, search.rank, draw).to(basis)
        tried = [(basis, validation), (basis, test), (control, test)]
        checked, iia, chance = (
            proportion(hits(problems, streams, search, *each)) for each in tried
        )
        floor = (
            sum(expected(task, search.variable, *p) == task.wrap(p[0].sum) for p in test) / count
        )
        rows.append((task.name, layer, *search, *iia, chance.value, floor, checked.value))
    measures = ["iia", "low", "high", "random_subspace", "floor", "validation"]
    table = pd.DataFrame(rows, columns=["task", "layer", *Search._fields, *measures])
    best = table.groupby(["variable", "after"], sort=False).validation.idxmax()
    table["chosen"] = table.index.isin(best)
    return table, {key: bases[index].cpu() for key, index in best.items()}


def _leading_axes(rows: Float[Tensor, "row width"]) -> tuple[Basis, int]:
    """The principal axes, and how many of them explain most of the variance."""
    _, values, axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    shares = values.square().cumsum(0) / values.square().sum()
    return axes.T, min(int((shares < _VARIANCE).sum()) + 1, _MOST_COMPONENTS)


def _start(axes: Basis, leading: int, rank: int, draw: torch.Generator) -> Basis:
    padding = torch.randn(len(axes), rank, generator=draw).to(axes)
    span = torch.linalg.qr(torch.cat([axes[:, : max(leading, rank)], padding], 1)).Q
    span = span[:, : max(leading, rank)]
    return span @ random_basis(span.shape[1], rank, draw).to(span)
