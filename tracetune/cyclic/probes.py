"""Probes for the cosine and sine of a value, at the cycle's period or over a range of periods."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.cyclic.interchange import depths
from tracetune.cyclic.problems import POSITIONS, Problems
from tracetune.progress import track

COMPONENTS = 5
_FOLDS, _PERMUTATIONS, _LONGEST = 5, 4, 150
_RIDGE = 1e-2
"""As a share of the mean variance of a dimension."""


@dataclass(frozen=True)
class Probes:
    table: pd.DataFrame
    """Held-out R² by probe, variable, layer, position and period."""
    circles: pd.DataFrame
    """Each prompt's cosine and sine with its value held out, where the circle is clearest."""


def waves(values: Tensor, periods: Sequence[int]) -> Float[Tensor, "value period 2"]:
    """Cosines and sines, exactly equal a period apart. The sine at period 2 is exactly zero."""
    lengths = torch.tensor(periods, device=values.device)
    angles = 2 * torch.pi * (values.double()[:, None] % lengths) / lengths
    table = torch.stack([angles.cos(), angles.sin()], -1)
    return table.where(table.abs() > 1e-9, 0)


def fit(
    rows: Float[Tensor, "row width"],
    targets: Float[Tensor, "row target"],
    components: int | None = None,
) -> tuple[Float[Tensor, "width target"], Float[Tensor, " target"]]:
    """Least squares with an intercept: on the first principal components, or with a small ridge."""
    mean = rows.mean(0)
    covariance, moments = (rows - mean).T @ (rows - mean), (rows - mean).T @ targets
    floor = 1e-12 * rows.square().sum() + 1e-30  # what a constant site's rounding amounts to
    if components:
        variances, axes = (part[..., -components:] for part in torch.linalg.eigh(covariance))
        weights = axes @ (axes.T @ moments / variances.where(variances > floor, torch.inf)[:, None])
    else:
        covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + floor)
        weights = torch.linalg.solve(covariance, moments)
    return weights, targets.mean(0) - mean @ weights


def probe(
    rows: Float[Tensor, "row width"],
    values: Sequence[int],
    periods: Sequence[int],
    components: int | None = None,
    seed: int = 0,
) -> tuple[pd.DataFrame, Float[Tensor, "row period 2"]]:
    """For each period, R² on new prompts and on new values, and both with the values permuted.

    Each is five-fold, and the components are fitted within each fold. The predictions on new
    values come too.
    """
    draw, (distinct, classes) = np.random.default_rng(seed), np.unique(values, return_inverse=True)
    labels = [distinct, *(draw.permutation(distinct) for _ in range(_PERMUTATIONS))]
    true = torch.stack([waves(torch.tensor(each[classes]), periods) for each in labels], 1).to(rows)
    variance = true.var(0, correction=0)
    schemes = {
        "": draw.permutation(len(rows)),
        "_new_values": draw.permutation(len(distinct))[classes],
    }
    columns, predictions = {"period": list(periods)}, []
    for scheme, numbers in schemes.items():
        predicted = torch.full_like(true, torch.nan)
        for fold in np.unique(numbers % _FOLDS) if len(distinct) > 1 else ():
            held = torch.tensor(numbers % _FOLDS == fold)
            weights, bias = fit(rows[~held], true[~held].flatten(1), components)
            predicted[held] = (rows[held] @ weights + bias).view(-1, *true.shape[1:])
        r2 = 1 - (predicted - true).square().mean(0) / variance.where(variance > 0, torch.nan)
        columns[f"r2{scheme}"] = r2[0].nanmean(-1).tolist()
        columns[f"permuted{scheme}"] = r2[1:].nanmean((0, 2)).tolist()
        predictions.append(predicted[:, 0])
    return pd.DataFrame(columns), predictions[-1]


def fit_probes(problems: Problems, seed: int = 0) -> Probes:
    """On the correctly answered prompts, at every layer and position."""
    task, model, solved = problems.task, problems.engine.model, problems.correct
    whole = {
        "input": [p.input for p in solved],
        "offset": [p.offset for p in solved],
        "sum": [p.sum for p in solved],
    }
    jobs = [
        ("fourier", name, values, range(2, min(_LONGEST, max(4, max(values)) // 2) + 1), None)
        for name, values in whole.items()
    ]
    circular = [
        (
            "circular",
            name.replace("sum", "output"),
            list(map(task.wrap, values)),
            [task.period],
            COMPONENTS,
        )
        for name, values in (whole.items() if task.cyclic else ())
    ]
    streams = problems.read(solved, list(depths(model).values()))
    places = list(product(enumerate(depths(model)), enumerate(POSITIONS)))
    tables, clearest = [], dict[str, tuple[float, pd.DataFrame]]()
    for (d, layer), (p, position) in track(places, "Probing", len(places)):
        rows = streams[:, d, p].to(model.device, torch.float64)
        if len(rows) < rows.shape[1]:  # a rotation into as many dimensions as there are rows
            rows = torch.linalg.qr(rows.T, "r").R.T
        for kind, variable, values, periods, components in [*circular, *jobs]:
            table, predicted = probe(rows, values, periods, components, seed)
            about = {"task": task.name, "variable": variable, "layer": layer, "position": position}
            tables.append(pd.DataFrame({"probe": kind, **about, **table}))
            merit = table.r2[0] + table.r2_new_values[0]
            if components and merit > clearest.get(variable, [-np.inf])[0]:
                cos, sin = predicted[:, 0].T.tolist()
                names = [str(v) if variable == "offset" else task.answer(v) for v in values]
                points = pd.DataFrame(
                    {**about, "value": values, "name": names, "cos": cos, "sin": sin}
                )
                clearest[variable] = merit, points
    circles = [points for _, points in clearest.values()]
    return Probes(pd.concat(tables, ignore_index=True), pd.concat(circles or [pd.DataFrame()]))
