"""Evaluations side by side, each paired with the first, question by question."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import pandas as pd
import plotly.graph_objects as go

import tracetune as tt
from tracetune.errors import InputError
from tracetune.evaluation.intervals import paired_change
from tracetune.evaluation.results import Evaluation, Record
from tracetune.report.notebook import Pictured

OOD_MEAN = "OOD mean"


@dataclass(frozen=True)
class Comparison(Pictured):
    table: pd.DataFrame
    """A row for each run and set: accuracy, and the change from the first run with its interval."""

    def wide(self) -> pd.DataFrame:
        """A row for each run and a column for each set, in percentage points."""
        rows = []
        for name, run in self.table.groupby("run", sort=False):
            cells = {"run": name, "tuned parameters": f"{run.tuned_parameters.iloc[0]:,}"}
            for row in run.itertuples():
                cell = f"{100 * row.accuracy:.1f}"
                if pd.notna(row.change):
                    change, low, high = (
                        100 * x for x in (row.change, row.change_low, row.change_high)
                    )
                    cell += f"\n{change:+.1f} [{low:+.1f}, {high:+.1f}]"
                label = row.set if row.set == OOD_MEAN else f"{row.set} ({row.domain})"
                cells[label] = cell
            rows.append(cells)
        return pd.DataFrame(rows)

    def figure(self) -> go.Figure:
        return tt.figures.changes(self)

    def metrics(self) -> dict[str, float]:
        return {
            f"compare/{row.run}/{'id' if row.domain == 'ID' else 'ood'}_change": row.change
            for row in self.table.dropna(subset="change").itertuples()
            if row.domain == "ID" or row.set == OOD_MEAN
        }


def compare(runs: Mapping[str, Evaluation]) -> Comparison:
    if len(runs) < 2:
        raise InputError("There is nothing to compare. Give --runs two or more evaluations.")
    (first, baseline), *_ = runs.items()
    inside, *outside = baseline.sets
    columns = {name: [name] for name in baseline.sets} | ({OOD_MEAN: outside} if outside else {})
    rows = []
    for name, run in runs.items():
        if _questions(run) != _questions(baseline):
            raise InputError(
                f"'{name}' and '{first}' answered different questions, so they cannot be paired. "
                "Evaluate both with the same --data, --ood and --limit."
            )
        outcomes = {
            set_name: [
                (before.correct, after.correct)
                for before, after in zip(
                    _ordered(records), _ordered(run.sets[set_name]), strict=True
                )
            ]
            for set_name, records in baseline.sets.items()
        }
        for column, members in columns.items():
            change = paired_change([outcomes[m] for m in members]) if name != first else [None] * 3
            rows.append(
                {
                    "run": name,
                    "tuned_parameters": run.tuned_parameters,
                    "set": column,
                    "domain": "ID" if column == inside else "OOD",
                    "accuracy": fmean(run.accuracy(member).value for member in members),
                    **dict(zip(("change", "change_low", "change_high"), change, strict=True)),
                }
            )
    return Comparison(pd.DataFrame(rows))


def _key(record: Record) -> tuple[str, str, list[str], str]:
    return record.set, record.question, record.choices, record.answer


def _ordered(records: list[Record]) -> list[Record]:
    return sorted(records, key=_key)


def _questions(run: Evaluation) -> list[tuple[str, str, list[str], str]]:
    return sorted(map(_key, run.records))
