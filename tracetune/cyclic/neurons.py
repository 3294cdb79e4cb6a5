"""The neurons that write into a task's output subspace, checked by ablation."""

import random
from dataclasses import dataclass
from statistics import fmean

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.cyclic.probes import waves
from tracetune.cyclic.problems import Problems
from tracetune.cyclic.subspaces import Subspaces
from tracetune.engine.branch import Edit, Site
from tracetune.evaluation.intervals import proportion
from tracetune.model.neurons import Neurons

_RANDOM_SETS, _SHOWN = 10, 32


@dataclass(frozen=True)
class NeuronStudy:
    scores: pd.DataFrame
    """Each neuron's share of its length that lies in the subspace, highest first."""
    ablations: pd.DataFrame
    thresholds: pd.DataFrame
    """The accuracy with the neurons above each threshold zeroed."""
    by_sum: pd.DataFrame
    """The top selected neurons' mean activation at each sum."""


@torch.no_grad()
def study_neurons(
    problems: Problems, subspaces: Subspaces, threshold: float | None = None, seed: int = 0
) -> NeuronStudy:
    """Ablations are at the last token, on all of the prompts, answered correctly or not."""
    model, layer, task = problems.engine.model, subspaces.layer, problems.task.name
    subspaces.require_fit(model)
    neurons, basis = Neurons(model, layer), subspaces.output(task)
    scores = (neurons.directions().cpu() @ basis).norm(dim=1)
    by_chance = (basis.shape[1] / len(basis)) ** 0.5
    threshold = max(0.4, 1.5 * by_chance) if threshold is None else threshold
    inputs = problems.read(problems.all, [Site("mlp_in", layer)], last_only=True)[:, 0, 0]

    def solved(factors: Tensor) -> list[bool]:
        outputs = neurons.output(inputs, factors)
        return problems.solved(problems.all, [Edit(Site("mlp_out", layer), row) for row in outputs])

    chosen, order = scores > threshold, scores.argsort(descending=True)
    count, others, draw = int(chosen.sum()), (~chosen).nonzero()[:, 0].tolist(), random.Random(seed)
    changes = {
        "none": 1 + 0 * chosen,
        "zeroed": ~chosen,
        "negated": 1 - 2 * chosen,
        "kept alone": chosen,
    }
    rows = [(task, name, count, *proportion(solved(factors))) for name, factors in changes.items()]
    if count <= len(others):
        sets = (
            torch.tensor(draw.sample(others, count), dtype=torch.long) for _ in range(_RANDOM_SETS)
        )
        chance = [fmean(solved(torch.ones(len(scores)).index_fill(0, each, 0))) for each in sets]
        rows.append((task, "random sets zeroed", count, fmean(chance), min(chance), max(chance)))
    ablations = pd.DataFrame(
        rows, columns=["task", "ablation", "neurons", "accuracy", "low", "high"]
    )

    counts = {step / 20: int((scores > step / 20).sum()) for step in range(21)}
    accuracy = {
        n: fmean(solved(torch.ones(len(scores)).index_fill(0, order[:n], 0)))
        for n in set(counts.values())
    }
    thresholds = pd.DataFrame(
        [(task, level, n, accuracy[n]) for level, n in counts.items()],
        columns=["task", "threshold", "neurons", "accuracy"],
    )

    shown = order[: min(count, _SHOWN, model.anatomy.width)].tolist()
    activations = pd.DataFrame(neurons.activations(inputs, shown).cpu().numpy(), columns=shown)
    means = activations.groupby([problem.sum for problem in problems.all]).mean()
    table = pd.DataFrame({"task": task, "layer": layer, "neuron": order, "score": scores[order]})
    table = table.assign(selected=table.score > threshold, threshold=threshold, chance=by_chance)
    periods = _periods(torch.tensor(means.index), torch.tensor(means.to_numpy()))
    table["period"] = table.neuron.map(dict(zip(shown, periods, strict=True))).astype("Int64")
    by_sum = means.rename_axis("sum").reset_index().melt("sum", None, "neuron", "activation")
    return NeuronStudy(table, ablations, thresholds, by_sum.assign(task=task))


def _periods(sums: Tensor, means: Float[Tensor, "sum neuron"]) -> list[int]:
    """The period of the sinusoid that fits each neuron best."""
    periods = range(2, max(2, int(sums.max())) + 1)
    design = torch.nn.functional.pad(waves(sums, periods), (0, 1), value=1).transpose(0, 1)
    errors = (design @ torch.linalg.pinv(design) @ means.double() - means).square().sum(1)
    return [periods[index] for index in errors.argmin(0).tolist()]
