"""Activation patching: how much of a prediction is lost when one component is changed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tracetune import ranks
from tracetune.engine.branch import Branch, Edit, Frozen, Site, Source
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.interpret.cases import Case, Cases
from tracetune.interpret.scores import Scores
from tracetune.journal import journaled
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction
from tracetune.settings import Effect, Metric

_FROZEN: dict[Effect, Frozen] = {"total": "nothing", "path": "heads", "direct": "heads and mlps"}
_TOP_K = 10

type Variants = Callable[[Case], Sequence[tuple[Edit, ...]]]
"""The edits of each variant of a case. Every case has as many variants."""


def rank_heads(
    model: Model,
    cases: Cases,
    effect: Effect = "path",
    metric: Metric = "topk",
    layer: int | None = None,
) -> Scores:
    """Replace each head's output at the object position with its output on the counterfactual.

    A head's score is the metric of the clean run minus that of the patched one. With a `layer`,
    the metric is read through the lens after that layer, and later heads have no score.
    """
    cases.require_counterfactuals()
    values = measure_cases(
        model, cases, partial(head_patches, model, layer), "Patching heads", metric, effect, layer
    )
    origin = {**cases.origin, "effect": effect, "metric": metric}
    origin |= {} if layer is None else {"layer": layer}
    return _losses(values, cases, origin, (len(cases), -1, model.anatomy.heads))


def knock_out_mlps(model: Model, cases: Cases) -> Scores:
    """How far the object's probability falls with each MLP's output zeroed at its position."""
    zeroed = [(Edit(Site("mlp_out", layer)),) for layer in range(model.anatomy.layers)]
    values = measure_cases(model, cases, lambda case: zeroed, "Knocking out MLPs")
    return _losses(values, cases, cases.origin, (len(cases), -1))


def head_patches(model: Model, last: int | None, case: Case) -> list[tuple[Edit]]:
    source, heads = Source(case.counterfactual), range(model.anatomy.heads)
    sites = [
        Site("z", layer) for layer in range(model.anatomy.layers if last is None else last + 1)
    ]
    return [(Edit(site, source, head=head),) for site in sites for head in heads]


def measure_cases(
    model: Model,
    cases: Cases,
    variants: Variants,
    label: str,
    metric: Metric = "prob",
    effect: Effect = "total",
    layer: int | None = None,
) -> Float[np.ndarray, "case 1+variant"]:
    """`measure_variants`, over all processes."""
    cases.require_fit(model)

    def work(share: Sequence[Case]) -> list[list[float]]:
        def measure(indexes: list[int]) -> Iterator[tuple[int, list[float]]]:
            chosen = [share[index] for index in indexes]
            values = measure_variants(Engine(model), chosen, variants, metric, effect, layer)
            return enumerate(row.tolist() for row in values)

        return journaled(label, [(case, metric, effect, layer) for case in share], measure)

    return np.array(ranks.spread(work, cases.cases))


@torch.no_grad()
def measure_variants(
    engine: Engine,
    cases: Sequence[Case],
    variants: Variants,
    metric: Metric,
    effect: Effect,
    layer: int | None,
) -> Iterator[Float[np.ndarray, " 1+variant"]]:
    """For each case, the metric of the clean run and then of each variant."""
    if effect not in _FROZEN:
        raise InputError(f"There is no effect '{effect}'. Use one of: {', '.join(_FROZEN)}.")
    branches = (
        Branch(case.object.tokens, edits) for case in cases for edits in [(), *variants(case)]
    )
    site = engine.final if layer is None else Site("resid_post", layer)
    readings, count = engine.stream(branches, [site], _FROZEN[effect]), 1 + len(variants(cases[0]))
    for case in cases:
        finals = torch.cat([final for (final,) in islice(readings, count)])
        yield measure(engine.model, case.object, finals, metric).cpu().double().numpy()


def _losses(
    values: np.ndarray, cases: Cases, origin: dict[str, Any], shape: tuple[int, ...]
) -> Scores:
    seen = tuple(case.key for case in cases.cases)
    return Scores((values[:, :1] - values[:, 1:]).reshape(shape), cases.model, origin, seen)


def measure(
    model: Model, prediction: Prediction, finals: Float[Tensor, "run width"], metric: Metric
) -> Float[Tensor, " run"]:
    """The metric of each run's last residual stream. The first run is the clean one."""
    target = prediction.target
    if metric == "prob":
        return model.logits(finals).softmax(-1)[:, target]
    if metric == "logit-diff":
        logits = model.logits(finals, torch.tensor([target, *prediction.rivals]))
        return logits[:, 0] - logits[:, 1:].mean(-1)
    if metric == "topk":
        # A ratio of probabilities needs no normaliser, and so only these tokens' logits.
        top = model.logits(finals[:1])[0].topk(_TOP_K).indices.tolist()
        tokens = torch.tensor([target, *(token for token in top if token != target)])
        return model.logits(finals, tokens).softmax(-1)[:, 0]
    raise InputError(f"There is no metric '{metric}'. Use topk, logit-diff or prob.")
