"""Interchange interventions: put in another prompt's residual stream, and see what is answered."""

import random
from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from tracetune import ranks
from tracetune.cyclic.problems import POSITIONS, Problem, Problems
from tracetune.cyclic.tasks import Task
from tracetune.engine.branch import Edit, Site
from tracetune.evaluation.intervals import proportion
from tracetune.model.model import Model
from tracetune.progress import track

LABELS = ("input", "offset", "output")
Pair = tuple[Problem, Problem]
"""The base, and the source of the activation."""

_PATCHES_AT_ONCE = 128


def draw_pairs(problems: Sequence[Problem], count: int, seed: int = 0) -> list[Pair]:
    draw = random.Random(seed)
    return [(draw.choice(problems), draw.choice(problems)) for _ in range(count)]


def expected(task: Task, label: str, base: Problem, source: Problem) -> int:
    """The answer if the source's input, its offset, or both were taken over."""
    x = base.input if label == "offset" else source.input
    return task.wrap(x + (base.offset if label == "input" else source.offset))


def depths(model: Model) -> dict[int, Site]:
    """By layer, the stream after it. Layer -1 is the embeddings."""
    return {layer: Site.after(layer + 1) for layer in range(-1, model.anatomy.layers)}


def interchange(
    problems: Problems, pairs: int = 4096, seed: int = 0, positions: Sequence[str] = POSITIONS
) -> pd.DataFrame:
    """The interchange intervention accuracy (IIA) for each layer, position and label.

    `floor` is the IIA of a patch that does nothing. `iia_distinct` is over the pairs in which the
    base's answer and the three labels all differ.
    """
    task, drawn = problems.task, draw_pairs(problems.correct, pairs, seed)
    said = patched_answers(problems, drawn, positions)
    labels = np.array([[expected(task, label, *pair) for label in LABELS] for pair in drawn])
    own = np.array([task.wrap(base.sum) for base, _ in drawn])
    distinct = np.array([len(set(row)) == 4 for row in np.c_[labels, own].tolist()])
    rows = []
    for (d, layer), (p, position), (n, label) in product(
        *map(enumerate, (depths(problems.engine.model), positions, LABELS))
    ):
        hits = said[:, p, d] == labels[:, n]
        apart = hits[distinct].mean() if distinct.any() else np.nan
        floor = (own == labels[:, n]).mean()
        rows.append((layer, position, label, *proportion(hits.tolist()), floor, apart, task.name))
    columns = ["layer", "position", "label", "iia", "low", "high", "floor", "iia_distinct", "task"]
    return pd.DataFrame(rows, columns=columns)


def patched_answers(
    problems: Problems, pairs: Sequence[Pair], positions: Sequence[str] = POSITIONS
) -> np.ndarray:
    """By pair, position and depth: the number of the answer, or NaN."""
    sites, places = list(depths(problems.engine.model).values()), map(POSITIONS.index, positions)
    # A source counts only up to its patched token, so many pairs ask for the same patch.
    wanted = {
        (index, place): (base.tokens, place, source.tokens[: source.positions[place] + 1])
        for place in places
        for index, (base, source) in enumerate(pairs)
    }
    patches = {key: (*pairs[index], place) for (index, place), key in wanted.items()}

    def work(share: Sequence[tuple[Problem, Problem, int]]) -> list[np.ndarray]:
        sources = sorted({source for _, source, _ in share}, key=lambda source: source.tokens)
        streams, answers = dict(zip(sources, problems.read(sources, sites), strict=True)), []
        starts = range(0, len(share), _PATCHES_AT_ONCE)
        for start in track(starts, "Patching", len(starts)):
            answers += problems.said(
                [
                    base.edited(Edit(site, value, base.positions[place]))
                    for base, source, place in share[start : start + _PATCHES_AT_ONCE]
                    for site, value in zip(sites, streams[source][:, place], strict=True)
                ]
            )
        return list(np.array(answers, float).reshape(len(share), -1))

    keys = sorted(patches)
    found = dict(zip(keys, ranks.spread(work, [patches[key] for key in keys]), strict=True))
    by_place = np.stack([found[key] for key in wanted.values()])
    return by_place.reshape(len(positions), len(pairs), -1).transpose(1, 0, 2)


def handoff_layer(problems: Problems, seed: int = 0) -> int:
    """The first layer after which the last token carries the answer in half of the pairs."""
    table = interchange(problems, 256, seed, ["last"]).query("label == 'output' and layer >= 0")
    return int(table.layer[table.iia - table.floor >= (1 - table.floor) / 2].min())
