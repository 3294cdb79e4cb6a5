"""Methods side by side over seeds: each against the base model, and SSFT against each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

import tracetune as tt
from tracetune.data.example import Questions
from tracetune.evaluation.intervals import change_over_seeds, proportion
from tracetune.evaluation.measures import Measures
from tracetune.report.notebook import Pictured

_TESTS = ("generate", "likelihood")
_ACCURACIES = (*_TESTS, "validation accuracy")


@dataclass(frozen=True)
class Study(Pictured):
    table: pd.DataFrame
    """A row for each method, measure and domain: its mean, and its change with a 95% interval."""
    leads: pd.DataFrame
    """SSFT's difference from each other method, seed by seed. It is empty without SSFT."""

    def wide(self) -> pd.DataFrame:
        """Accuracies are in %, and have a star if their interval includes chance."""

        def cell(row: pd.Series) -> str:
            mean = _shown(row, "mean") + "*" * row.at_chance
            return mean if row.method == "base" else f"{mean}\n{_change(row)}"

        return _wide(self.table, self.table.apply(cell, axis=1), ["method", "parameters"])

    def wide_leads(self) -> pd.DataFrame:
        return _wide(self.leads, self.leads.apply(_change, axis=1), ["against"])

    def figure(self) -> go.Figure:
        return tt.figures.gains(self.table[self.table.measure.isin(_TESTS)])

    def metrics(self) -> dict[str, float]:
        rows = self.table.itertuples()
        return {f"study/{r.method}/{r.measure}/{r.domain}".rstrip("/"): r.change for r in rows}


def summarise(
    base: Measures, methods: Mapping[str, Sequence[Measures]], sets: Sequence[Questions]
) -> Study:
    """Each method has a run for each seed. The out-of-domain sets weigh equally."""
    chance = {q.name: fmean(1 / (len(e.options) or np.inf) for e in q.examples) for q in sets}

    def at_chance(measure: str, names: list[str], mean: float) -> bool:
        if measure not in _ACCURACIES:
            return False
        # Every seed answers the same questions, so they count once.
        count = sum(len(base.values[measure][name]) for name in names)
        _, low, high = proportion([index < round(mean * count) for index in range(count)])
        return low <= fmean(chance[name] for name in names) <= high

    table, leads = [], []
    for method, runs in {"base": [base], **methods}.items():
        about = {"method": method, "parameters": runs[0].parameters, "seeds": len(runs)}
        for names, row in _differences(runs, [base]):
            table.append(about | row | {"at_chance": at_chance(row["measure"], names, row["mean"])})
        if "ssft" in methods and method not in ("base", "ssft"):
            leads += [{"against": method} | row for _, row in _differences(methods["ssft"], runs)]
    return Study(pd.DataFrame(table), pd.DataFrame(leads))


def _differences(
    runs: Sequence[Measures], others: Sequence[Measures]
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """For each measure and domain, its sets and its row. `others` has one run, or one a seed."""
    for measure, (inside, *outside) in others[0].values.items():
        domains = {"ID": [inside], "OOD": outside} if measure in _TESTS else {"": [inside]}
        for domain, names in domains.items():
            if not names or not all(measure in run.values for run in (*runs, *others)):
                continue
            after, before = (
                [np.array([run.values[measure][name] for run in side]) for name in names]
                for side in (runs, others)
            )
            changes = list(map(np.subtract, after, before, strict=True))
            change, low, high = change_over_seeds(changes, measure in _ACCURACIES)
            row = {"measure": measure, "domain": domain, "mean": fmean(map(np.mean, after))}
            yield names, row | {"change": change, "low": low, "high": high}


def _shown(row: pd.Series, column: str, sign: str = "") -> str:
    if row.measure in _ACCURACIES:
        return f"{100 * row[column]:{sign}.1f}"
    return f"{row[column]:{sign}.{4 if row.measure == 'drift' else 3}f}"


def _change(row: pd.Series) -> str:
    change, low, high = (_shown(row, column, "+") for column in ("change", "low", "high"))
    return change if pd.isna(row.low) else f"{change} [{low}, {high}]"


def _wide(table: pd.DataFrame, cells: pd.Series, index: list[str]) -> pd.DataFrame:
    long = table.assign(cell=cells, column=(table.measure + " " + table.domain).str.strip())
    wide = long.pivot_table("cell", index, "column", "first", sort=False)
    return wide.rename_axis(columns=None).reset_index()
