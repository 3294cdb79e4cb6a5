"""Methods side by side over seeds, each as its change from the base model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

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

    def wide(self) -> pd.DataFrame:
        """Accuracies are in %, and have a star if their interval includes chance."""

        def cell(row: pd.Series) -> str:
            scale, digits = (100, 1) if row.measure in _ACCURACIES else (1, 4)
            mean, change, low, high = (scale * row[c] for c in ("mean", "change", "low", "high"))
            text = f"{mean:.{digits}f}{'*' * row.at_chance}"
            interval = f"[{low:+.{digits}f}, {high:+.{digits}f}]" if low == low else ""
            return text if row.method == "base" else f"{text}\n{change:+.{digits}f} {interval}"

        table = self.table.assign(cell=self.table.apply(cell, axis=1))
        table["column"] = (table.measure + " " + table.domain).str.strip()
        wide = table.pivot_table("cell", ["method", "parameters"], "column", "first", sort=False)
        return wide.rename_axis(columns=None).reset_index()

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
    rows = []
    for method, runs in {"base": [base], **methods}.items():
        for measure, before in base.values.items():
            inside, *outside = before
            domains = {"ID": [inside], "OOD": outside} if measure in _TESTS else {"": [inside]}
            for domain, names in domains.items():
                if not names:
                    continue
                after = [np.array([run.values[measure][name] for run in runs]) for name in names]
                changes = [values - before[name] for values, name in zip(after, names, strict=True)]
                mean, at_chance = fmean(values.mean() for values in after), False
                if measure in _ACCURACIES:
                    count = sum(values.shape[1] for values in after)
                    _, low, high = proportion([i < round(mean * count) for i in range(count)])
                    at_chance = low <= fmean(chance[name] for name in names) <= high
                about = method, runs[0].parameters, len(runs), measure, domain
                change = change_over_seeds(changes, measure in _ACCURACIES)
                rows.append((*about, mean, *change, at_chance))
    columns = [
        "method",
        "parameters",
        "seeds",
        "measure",
        "domain",
        "mean",
        "change",
        "low",
        "high",
    ]
    return Study(pd.DataFrame(rows, columns=[*columns, "at_chance"]))
