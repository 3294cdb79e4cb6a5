"""Activation patching: how much of a prediction is lost when one component is changed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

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
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction
from tracetune.progress import track
from tracetune.settings import Effect, Metric

_FROZEN: dict[Effect, Frozen] = {"total": "nothing", "path": "heads", "direct": "heads and mlps"}
_TOP_K = 10


def rank_heads(
    model: Model, cases: Cases, effect: Effect = "path", metric: Metric = "topk"
) -> Scores:
    """Replace each head's output at the object position with its output on the counterfactual.

    A head's score is the metric of the clean run minus that of the patched one.
    """
    if effect not in _FROZEN:
        raise InputError(f"There is no effect '{effect}'. Use one of: {', '.join(_FROZEN)}.")
    layers, heads = model.anatomy.layers, model.anatomy.heads

    def patches(case: Case) -> list[Edit]:
        source = Source(case.counterfactual)
        sites = [Site("z", layer) for layer in range(layers)]
        return [Edit(site, source, head=head) for site in sites for head in range(heads)]

    values = effects(model, cases, patches, _FROZEN[effect], metric, "Patching heads")
    origin = {**cases.origin, "effect": effect, "metric": metric}
    return Scores(values.reshape(-1, layers, heads), model.identity, origin)


def knock_out_mlps(model: Model, cases: Cases) -> Scores:
    """How far the object's probability falls with each MLP's output zeroed at its position."""
    edits = [Edit(Site("mlp_out", layer)) for layer in range(model.anatomy.layers)]
    values = effects(model, cases, lambda case: edits, "nothing", "prob", "Knocking out MLPs")
    return Scores(values, model.identity, cases.origin)


def effects(
    model: Model,
    cases: Cases,
    edits: Callable[[Case], list[Edit]],
    frozen: Frozen,
    metric: Metric,
    label: str,
) -> Float[np.ndarray, "case edit"]:
    """Clean minus edited, for each edit on its own. Every case has as many edits."""
    model.require_same(cases.model, "These cases")
    count = len(edits(cases.cases[0]))

    def branches(share: Sequence[Case]) -> Iterator[Branch]:
        for case in share:
            yield Branch(case.object.tokens)
            yield from map(partial(Branch, case.object.tokens), zip(edits(case)))

    @torch.no_grad()
    def measure_all(share: Sequence[Case]) -> list[np.ndarray]:
        readings, losses = Engine(model).stream(branches(share), frozen=frozen), []
        for case in track(share, label, len(share)):
            finals = torch.cat([final for (final,) in islice(readings, 1 + count)])
            values = measure(model, case.object, finals, metric)
            losses.append((values[0] - values[1:]).double().cpu().numpy())
        return losses

    return np.stack(ranks.spread(measure_all, cases.cases))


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
