"""Choosing a mask from the scores, and a random one to control for it."""

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tracetune.errors import InputError
from tracetune.interpret.lens import MlpRanking
from tracetune.interpret.scores import Scores
from tracetune.model.model import Model
from tracetune.tuning.mask import Head, Mask
from tracetune.tuning.slices import count_parameters

_SPLITS = 50
_DRAWS = 100


def choose_mask(
    model: Model,
    head_scores: Scores,
    mlp_scores: MlpRanking,
    heads: int = 32,
    mlps: int = 1,
    seed: int = 0,
) -> Mask:
    """The top heads, and the MLPs that most prefer the object among those that it depends on."""
    for scores in (head_scores, mlp_scores.knockout):
        model.require_same(scores.model, "These scores")
        if scores.origin.get("split") == "test":
            raise InputError("These scores are from a test split. Measure them with --split train.")
    mask = Mask(_top_heads(head_scores, heads), _top_mlps(mlp_scores, mlps), model.identity)
    notes = [
        f"MLP {layer} was chosen for its knockout effect alone: too few MLPs have a knockout "
        "interval that excludes zero."
        for layer in mask.mlps
        if not mlp_scores.knockout.above_zero[layer]
    ]
    if len(mask.heads) < heads or len(mask.mlps) < mlps:
        notes.append(
            f"The model has fewer than {heads} heads or {mlps} MLPs, so it gives all it has."
        )
    about = {
        "parameters": count_parameters(model.network, model.anatomy, mask),
        "scores": {
            "heads": {**head_scores.origin, "cases": len(head_scores)},
            "mlps": {**mlp_scores.knockout.origin, "cases": len(mlp_scores)},
        },
        "split_half_agreement": {
            "heads": _agreement(_top_heads, head_scores, len(mask.heads), seed),
            "mlps": _agreement(_top_mlps, mlp_scores, len(mask.mlps), seed),
        },
        "notes": notes,
        "seen": sorted({*head_scores.seen, *mlp_scores.knockout.seen}),
    }
    return replace(mask, about=about)


def random_mask(model: Model, mask: Mask, seed: int = 0) -> Mask:
    """As many heads and key-value groups in each layer, and as many MLPs among the mask's layers.

    It repeats as few of the mask's own choices as it can.
    """
    anatomy, draw = model.anatomy, random.Random(seed)
    size = anatomy.heads // anatomy.kv_heads

    def shuffled(own: list[Head]) -> dict[Head, Head]:
        groups = draw.sample(range(anatomy.kv_heads), anatomy.kv_heads)
        order = [group * size + at for group in groups for at in draw.sample(range(size), size)]
        return {(layer, head): (layer, order[head]) for layer, head in own}

    layers = sorted({layer for layer, _ in mask.heads})
    swapped: dict[Head, Head] = {}
    for layer in layers:
        own = [head for head in mask.heads if head[0] == layer]
        draws = [shuffled(own) for _ in range(_DRAWS)]
        swapped |= min(draws, key=lambda drawn: len(drawn.keys() & drawn.values()))
    heads = [swapped[head] for head in mask.heads]

    def weight(layer: int) -> int:
        return count_parameters(model.network, anatomy, Mask((), (layer,)))

    mlps: list[int] = []
    for layer in mask.mlps:
        others = sorted(set(layers or range(anatomy.layers)) - {*mask.mlps, *mlps})
        mlps.append(
            draw.choice([other for other in others if weight(other) == weight(layer)] or [layer])
        )
    control = Mask(tuple(heads), tuple(mlps), mask.model)
    about = {
        "parameters": count_parameters(model.network, anatomy, control),
        "random": {"seed": seed, "heads_in_common": len(set(heads) & set(mask.heads))},
    }
    return replace(control, about=about)


def _top_heads(scores: Scores, count: int) -> tuple[Head, ...]:
    order = np.argsort(-scores.mean, axis=None, kind="stable")[:count]
    return tuple(divmod(index, scores.mean.shape[1]) for index in order.tolist())


def _top_mlps(ranking: MlpRanking, count: int) -> tuple[int, ...]:
    passes = ranking.knockout.above_zero
    merit = np.where(passes, ranking.preference.mean, ranking.knockout.mean)
    return tuple(np.lexsort((-merit, ~passes))[:count].tolist())


def _agreement[Ranking: (Scores, MlpRanking)](
    top: Callable[[Ranking, int], tuple[object, ...]], ranking: Ranking, count: int, seed: int
) -> float | None:
    """The share of its choices that one half of the cases has in common with the other half."""
    if not count or len(ranking) < 2:
        return None
    draw, common = np.random.default_rng(seed), 0
    for _ in range(_SPLITS):
        halves = np.array_split(draw.permutation(len(ranking)), 2)
        first, second = (set(top(ranking.of_cases(half), count)) for half in halves)
        common += len(first & second)
    return common / (count * _SPLITS)
