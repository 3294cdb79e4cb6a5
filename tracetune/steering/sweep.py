"""Trying a grid of settings on one split, and reporting each direction's best on another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from tracetune import ranks
from tracetune.errors import InputError
from tracetune.evaluation.intervals import proportion
from tracetune.report.drawing import grids
from tracetune.report.notebook import Pictured

type Outcome = dict[str, Any]
"""Its `gain` is what a setting is chosen for. A measure that does not apply to it is None."""


class Setting(NamedTuple):
    direction: str
    layer: int
    strength: float


_KEYS = list(Setting._fields)


@dataclass(frozen=True)
class Sweep(Pictured):
    trials: pd.DataFrame
    """A row for each split, setting and item."""
    rates: tuple[str, ...]
    """The columns that hold whether something happened."""
    means: tuple[str, ...]
    chosen: list[Setting]
    """Each direction's best on the choosing split, the best of them first."""

    @classmethod
    def joined(cls, sweeps: Sequence["Sweep"]) -> "Sweep":
        """Of sweeps that have the same measures and different directions."""
        trials = pd.concat([sweep.trials for sweep in sweeps], ignore_index=True)
        chosen = [setting for sweep in sweeps for setting in sweep.chosen]
        return cls(trials, sweeps[0].rates, sweeps[0].means, chosen)

    def table(self) -> pd.DataFrame:
        """A row for each split and setting. Each rate has its Wilson 95% interval and its count."""
        return self._table.copy()

    @cached_property
    def _table(self) -> pd.DataFrame:
        rows = []
        for key, trials in self.trials.groupby(["split", *_KEYS], sort=False):
            row: dict[str, Any] = dict(zip(["split", *_KEYS], key, strict=True))
            for rate in self.rates:
                outcomes = trials[rate].dropna().astype(bool).tolist()
                estimate = proportion(outcomes) if outcomes else [float("nan")] * 3
                row |= dict(zip((rate, f"{rate}_low", f"{rate}_high"), estimate, strict=True))
                row[f"{rate}_of"] = len(outcomes)
            rows.append(row | trials[["gain", *self.means]].astype(float).mean().to_dict())
        return pd.DataFrame(rows)

    def overview(self) -> pd.DataFrame:
        """The chosen settings on the reporting split, in percentages."""
        table = self.table().query("split == 'report'")
        cells = {
            rate: [
                f"{100 * value:.0f} [{100 * low:.0f}, {100 * high:.0f}] of {count:.0f}"
                if count
                else ""
                for value, low, high, count in table.filter(
                    regex=f"^{rate}(_low|_high|_of)?$"
                ).values
            ]
            for rate in self.rates
        }
        return table[_KEYS].assign(**cells).join(table[list(self.means)])

    def metrics(self) -> dict[str, float]:
        table = self.table().query("split == 'report'").set_index("direction")
        values = table[[*self.rates, *self.means]].stack().dropna()
        return {f"steer/{name}/{measure}": float(v) for (name, measure), v in values.items()}

    def figure(self, measure: str | None = None) -> go.Figure:
        measure = measure or self.rates[0]
        table = self.table().query("split == 'choose'")
        title = f"{measure.replace('_', ' ').capitalize()}, on the choosing split"
        return grids(table, "strength", "layer", measure, "direction", title)


def run_sweep[Item](
    settings: Sequence[Setting],
    choose_on: Sequence[Item],
    report_on: Sequence[Item],
    run: Callable[[Sequence[tuple[Item, Setting]]], list[Outcome]],
    rates: tuple[str, ...],
    means: tuple[str, ...] = (),
) -> Sweep:
    """The processes split the items. Of settings that gain as much, the weakest is chosen."""
    if not (settings and choose_on and report_on):
        raise InputError("A sweep needs a setting and two examples. Give more of them.")

    def work(split: str, tried: Sequence[Setting], share: Sequence[Item]) -> list[Outcome]:
        trials = [(item, setting) for item in share for setting in tried]
        outcomes = zip(trials, run(trials), strict=True)
        return [{"split": split, **setting._asdict(), **found} for (_, setting), found in outcomes]

    first = ranks.spread(partial(work, "choose", list(dict.fromkeys(settings))), choose_on)
    gains = pd.DataFrame(first).groupby(_KEYS, sort=False, as_index=False).gain.mean()
    ranked = gains.assign(size=gains.strength.abs()).sort_values(
        ["gain", "size"], ascending=[False, True], kind="stable"
    )
    chosen = [Setting(*row) for row in ranked.drop_duplicates("direction")[_KEYS].values.tolist()]
    second = ranks.spread(partial(work, "report", chosen), report_on)
    return Sweep(pd.DataFrame(first + second), rates, means, chosen)
