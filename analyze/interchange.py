"""Find where a cyclic task's input, offset and output are, by swapping residual streams."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.cyclic.settings import CycleSettings
from tracetune.settings import POSITIVE


@dataclass(frozen=True, kw_only=True)
class Settings(CycleSettings):
    pairs: Annotated[int, POSITIVE] = 4096
    """How many pairs of correctly answered prompts to draw."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze interchange", settings) as run:
        tables = []
        for problems in settings.load_problems(run):
            tables.append(table := tt.interchange(problems, settings.pairs, settings.seed))
            run.figure(f"iia_{problems.task.name}", tt.cycle_figures.interchange(table))

        table = tt.stacked(tables)
        best = table.loc[table.groupby(["task", "position", "label"], sort=False).iia.idxmax()]
        run.table("iia", table)
        run.table("peaks", best.query("iia > floor + 0.2"), "Peaks above the floor", rows=len(best))
        run.summary({f"iia/{r.task}/{r.position}/{r.label}": r.iia for r in best.itertuples()})


if __name__ == "__main__":
    tt.launch(__name__)
