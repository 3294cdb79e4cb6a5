"""Checking a ranking by removing what it found, on cases that it did not see."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

import tracetune as tt
from tracetune.engine.branch import Branch, Edit, Site, Source
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.interpret.cases import Case, Cases
from tracetune.interpret.patching import measure_cases
from tracetune.interpret.scores import standard_error
from tracetune.model.model import Model
from tracetune.report.notebook import Pictured
from tracetune.settings import Ablation
from tracetune.tuning.mask import Mask

type Part = tuple[Site, int | None]
"""A head, or a whole MLP."""


@dataclass(frozen=True)
class Knockout(Pictured):
    table: pd.DataFrame
    """For each set and number `removed`, the share of the object's probability that is lost."""

    def overview(self) -> pd.DataFrame:
        """With whole sets removed: the traced one, and the random ones' mean and maximum."""
        whole = self.table.groupby(["part", "set"], sort=False).last().reset_index()
        traced = whole[whole.set == "traced"].set_index("part")[["removed", "drop", "stderr"]]
        controls = whole[whole.set != "traced"].groupby("part")["drop"].agg(["mean", "max"])
        return traced.join(controls.add_prefix("random_")).reset_index()

    def metrics(self) -> dict[str, float]:
        rows = self.overview().set_index("part")[["drop", "random_mean"]].stack().dropna()
        return {f"knockout/{part}_{name}": float(value) for (part, name), value in rows.items()}

    def figure(self) -> go.Figure:
        return tt.figures.knockout(self.table)


def unseen(cases: Cases, mask: Mask) -> Cases:
    """Without those that the mask was chosen on."""
    seen = set(mask.about.get("seen", ())) - {""}
    kept = [case for case in cases.cases if case.key not in seen]
    if not kept:
        raise InputError(
            "The mask was chosen on all of these examples. Give others, or --split test."
        )
    lost = {"the ranking saw them": len(cases) - len(kept)} if len(kept) < len(cases) else {}
    return replace(cases, cases=kept, unusable=cases.unusable | lost)


def knock_out(
    model: Model,
    cases: Cases,
    mask: Mask,
    heads: int = 10,
    ablation: Ablation = "resample",
    random_sets: int = 5,
    seed: int = 0,
) -> Knockout:
    """Remove the mask's first heads one after another at the object position, and then its MLPs.

    A part's output becomes zero, its mean over the cases, or its output on the counterfactual.
    Each random set is as large, and is drawn from the parts that are not being tested.
    """
    mask.require_fit(model)
    cases, draw, layers = unseen(cases, mask), random.Random(seed), range(model.anatomy.layers)
    traced: dict[str, list[Part]] = {
        "heads": [(Site("z", layer), head) for layer, head in mask.heads[:heads]],
        "mlps": [(Site("mlp_out", layer), None) for layer in mask.mlps],
    }
    everything: dict[str, list[Part]] = {
        "heads": [
            (Site("z", layer), head) for layer in layers for head in range(model.anatomy.heads)
        ],
        "mlps": [(Site("mlp_out", layer), None) for layer in layers],
    }
    removals: dict[tuple[str, str, int], list[Part]] = {}
    for kind, chosen in traced.items():
        others = [part for part in everything[kind] if part not in chosen]
        if len(others) < len(chosen):
            raise InputError(f"Too few {kind} are left for a random set. Knock out fewer.")
        sets = {f"random {n + 1}": draw.sample(others, len(chosen)) for n in range(random_sets)}
        for name, parts in {"traced": chosen, **sets}.items():
            removals |= {(kind, name, count): parts[:count] for count in range(1, len(parts) + 1)}

    if ablation == "resample":
        cases.require_counterfactuals()
    means = (
        _means(model, cases, {s for p in removals.values() for s, _ in p})
        if ablation == "mean"
        else {}
    )

    def removed(case: Case, site: Site, head: int | None) -> Edit:
        if ablation == "mean":
            whole = means[site]
            return Edit(
                site,
                whole if head is None else whole.view(model.anatomy.heads, -1)[head],
                head=head,
            )
        return Edit(
            site, Source(case.counterfactual) if ablation == "resample" else None, head=head
        )

    def variants(case: Case) -> list[tuple[Edit, ...]]:
        return [tuple(removed(case, *part) for part in parts) for parts in removals.values()]

    clean, edited = np.split(measure_cases(model, cases, variants, "Knocking out"), [1], axis=1)
    kept = edited.mean(0) / clean.mean()
    table = pd.DataFrame(removals.keys(), columns=["part", "set", "removed"])
    table["probability"], table["drop"] = edited.mean(0), 1 - kept
    table["stderr"] = standard_error(edited - kept * clean) / clean.mean()  # of a ratio of means
    return Knockout(table)


@torch.no_grad()
def _means(model: Model, cases: Cases, sites: set[Site]) -> dict[Site, Tensor]:
    ordered = sorted(sites)
    readings = Engine(model).run((Branch(case.object.tokens) for case in cases.cases), ordered)
    return {site: reading.float().mean(0) for site, reading in zip(ordered, readings, strict=True)}
