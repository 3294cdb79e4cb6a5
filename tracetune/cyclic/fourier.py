"""Steering the sum: write its Fourier components where addition's probes read them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.cyclic.interchange import handoff_layer
from tracetune.cyclic.probes import fit, probe, waves
from tracetune.cyclic.problems import Problem, Problems
from tracetune.engine.branch import Prompt, Site
from tracetune.errors import InputError
from tracetune.steering.sweep import Outcome, Setting, Sweep, run_sweep
from tracetune.steering.vector import Steering

METHODS = ("sequential", "joint", "random")
_LARGEST_TARGET = 23
_CARRIED = 0.5
"""A probe that does worse on new sums has memorised them, and writing to it adds noise."""


@dataclass(frozen=True, eq=False)
class SumProbes:
    layer: int
    periods: Sequence[int]
    weights: Float[Tensor, "period 2 width"]
    bias: Float[Tensor, "period 2"]
    quality: pd.DataFrame

    @classmethod
    def of(
        cls, addition: Problems, layer: int, periods: Sequence[int], seed: int = 0
    ) -> "SumProbes | None":
        """Of those periods that the layer carries, if it has any."""
        if not periods or min(periods) < 2:
            raise InputError("Give --periods of 2 or more.")
        periods, sums = sorted(set(periods)), [problem.sum for problem in addition.correct]
        rows = _streams(addition, addition.correct, layer)
        quality = probe(rows, sums, periods, seed=seed)[0].assign(layer=layer)
        quality["used"] = quality.r2_new_values >= _CARRIED
        if not (periods := quality.period[quality.used].tolist()):
            return None
        weights, bias = fit(rows, waves(torch.tensor(sums), periods).flatten(1))
        return cls(layer, periods, weights.T.unflatten(0, (-1, 2)), bias.view(-1, 2), quality)

    def read(self, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row period 2"]:
        return torch.einsum("rw,pcw->rpc", rows, self.weights) + self.bias

    def moves(
        self,
        rows: Float[Tensor, "row width"],
        sums: Tensor,
        strength: float,
        method: str,
        seed: int = 0,
    ) -> Float[Tensor, "row width"]:
        """What to add so that the probes read each sum, at `strength` times their present radius.

        `sequential` sets one probe after another, so later ones disturb earlier ones. `joint` is
        the shortest move that sets them all, and `random` is as long as that.
        """
        reading = self.read(rows)
        wanted = strength * reading.norm(dim=-1, keepdim=True) * waves(sums, self.periods)
        if method == "sequential":
            moved = rows.clone()
            for period, part in product(range(len(self.periods)), (1, 0)):
                if (weight := self.weights[period, part]).any():
                    gap = wanted[:, period, part] - moved @ weight - self.bias[period, part]
                    moved += gap[:, None] * weight / weight.square().sum()
            return moved - rows
        joint = (wanted - reading).flatten(1) @ torch.linalg.pinv(self.weights.flatten(0, 1)).T
        if method == "joint":
            return joint
        draws = (torch.Generator().manual_seed(1000 * seed + n) for n in sums.tolist())
        noise = torch.stack([torch.randn(rows.shape[1], generator=draw) for draw in draws])
        return noise / noise.norm(dim=1, keepdim=True) * joint.norm(dim=1, keepdim=True)

    def origin(self, problems: Problems, sample: Sequence[Problem]) -> int:
        """How far the model's numbering of a cycle lies from the task's, by the probes."""
        reading, period = self.read(_streams(problems, sample, self.layer)), problems.task.period
        sums = torch.tensor([problem.sum for problem in sample])
        shifts = sorted(range(-period, period + 1), key=abs) if problems.task.cyclic else [0]
        return max(shifts, key=lambda by: float((reading * waves(sums + by, self.periods)).sum()))


def sum_probes(
    addition: Problems, layers: Sequence[int], periods: Sequence[int], seed: int = 0
) -> list[SumProbes]:
    """At those layers that carry a period. With none given, the first such since the handoff."""
    tried = layers or range(handoff_layer(addition, seed), addition.engine.model.anatomy.layers)
    found = filter(None, (SumProbes.of(addition, layer, periods, seed) for layer in tried))
    if not (probes := list(islice(found, None if layers else 1))):
        raise InputError(
            f"In layers {list(tried)}, no probe of the sum reaches R² {_CARRIED} on new sums. "
            "Take --layers and --periods from `tracetune analyze probes --task addition`."
        )
    return probes


def steer_sums(
    problems: Problems,
    probes: Sequence[SumProbes],
    strengths: Sequence[float] = (1, 2, 5, 10),
    prompts: int = 64,
    seed: int = 0,
) -> tuple[Sweep, pd.DataFrame]:
    """Sweep methods × layers × strengths, towards every target other than a prompt's own answer.

    The table has each answer's mean probability for each target, under the best method.
    """
    task, by_layer = problems.task, {each.layer: each for each in probes}
    targets = task.inputs if task.cyclic else range(2, min(_LARGEST_TARGET + 1, task.answers.stop))
    sample = random.Random(seed).sample(problems.correct, min(prompts, len(problems.correct)))
    halves = sample[::2], sample[1::2]
    origins = {layer: each.origin(problems, halves[0]) for layer, each in by_layer.items()}
    rows = {at: dict(zip(sample, _streams(problems, sample, at), strict=True)) for at in by_layer}

    def steered(items: Sequence[tuple[Problem, int]], setting: Setting) -> list[Prompt]:
        name, layer, strength = setting
        streams = torch.stack([rows[layer][problem] for problem, _ in items])
        sums = torch.tensor([target + origins[layer] for _, target in items])
        moves = by_layer[layer].moves(streams, sums, strength, name.split()[-1], seed).float()
        return [
            Steering(move, layer).prompt(p.tokens)
            for (p, _), move in zip(items, moves, strict=True)
        ]

    def run(trials: Sequence[tuple[tuple[Problem, int], Setting]]) -> list[Outcome]:
        said: dict[tuple[tuple[Problem, int], Setting], int | None] = {}
        for setting in dict.fromkeys(setting for _, setting in trials):
            items = [item for item, own in trials if own == setting]
            answers = problems.said(steered(items, setting))
            said |= {(item, setting): answer for item, answer in zip(items, answers, strict=True)}
        return [
            _outcome(problem, target, said[(problem, target), s]) for (problem, target), s in trials
        ]

    grid = product(
        (f"{task.name}, {method}" for method in METHODS), by_layer, map(float, strengths)
    )
    first, second = (
        [(p, n) for p in half for n in targets if n != task.wrap(p.sum)] for half in halves
    )
    sweep = run_sweep([Setting(*values) for values in grid], first, second, run, ("on_target",))

    best = next(setting for setting in sweep.chosen if not setting.direction.endswith("random"))
    means = [
        problems.probabilities(steered([(p, n) for p in halves[1]], best)).mean(0) for n in targets
    ]
    cells = [
        (task.name, origins[best.layer], task.answer(target), task.answer(number), probability)
        for target, mean in zip(targets, means, strict=True)
        for number, probability in zip(problems.answers, mean.tolist(), strict=True)
        if number < targets.stop + 10
    ]
    return sweep, pd.DataFrame(cells, columns=["task", "origin", "target", "answer", "probability"])


def _outcome(problem: Problem, target: int, said: int | None) -> Outcome:
    about = {"input": problem.input, "offset": problem.offset, "target": target, "said": said}
    return {"gain": int(said == target), "on_target": said == target, **about}


def _streams(problems: Problems, wanted: Sequence[Problem], layer: int) -> Tensor:
    return problems.read(wanted, [Site("resid_post", layer)], last_only=True)[:, 0, 0].double()
