"""Search for the subspaces that carry a task's variables, and patch through them between tasks."""

from dataclasses import dataclass
from itertools import permutations
from statistics import median_high

import tracetune as tt
from tracetune.cyclic.settings import CycleSettings, SearchOptions


@dataclass(frozen=True, kw_only=True)
class Settings(SearchOptions, CycleSettings):
    layer: int | None = None
    """The block to search in. By default, where most tasks' answers are at the last token."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze das", settings) as run:
        tasks = settings.load_problems(run)
        layer = settings.layer
        if layer is None:
            layer = median_high(tt.handoff_layer(each, settings.seed) for each in tasks)
        found = {each.task.name: tt.search_subspaces(each, layer, settings) for each in tasks}
        bases = {name: own for name, (_, own) in found.items()}
        subspaces = tt.Subspaces(tasks[0].engine.model.identity, layer, bases)

        run.save(subspaces.save)
        table = tt.stacked([table for table, _ in found.values()])
        best = table[table.chosen].drop(columns=["chosen", "validation"])
        run.table("das", table)
        run.table(
            "best", best, "IIA on new prompts, at the rank that validated best", rows=len(best)
        )
        run.figure("das", tt.cycle_figures.das(table))
        run.summary({f"das/{r.task}/{r.variable}/{r.after}": r.iia for r in best.itertuples()})
        if len(tasks) > 1:
            count = max(2, settings.pairs // 8)
            across = tt.stacked(
                [
                    tt.patch_across(subspaces, *pair, count, settings.seed)
                    for pair in permutations(tasks, 2)
                ]
            )
            run.table("across", across)
            run.figure("across", tt.cycle_figures.across(across))


if __name__ == "__main__":
    tt.launch(__name__)
