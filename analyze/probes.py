"""Probe each layer for circles and Fourier components of a task's input, offset and sum."""

from dataclasses import dataclass

import tracetune as tt
from tracetune.cyclic.settings import CycleSettings


@dataclass(frozen=True, kw_only=True)
class Settings(CycleSettings):
    pass


def main(settings: Settings) -> None:
    with tt.open_run("analyze probes", settings) as run:
        found = []
        for problems in settings.load_problems(run):
            found.append(probes := tt.fit_probes(problems, settings.seed))
            name = problems.task.name
            if problems.task.cyclic:
                run.figure(f"circular_{name}", tt.cycle_figures.circular(probes.table))
                run.figure(f"circles_{name}", tt.cycle_figures.circles(probes.circles))
            run.figure(f"fourier_{name}", tt.cycle_figures.fourier(probes.table))

        table = tt.stacked([probes.table for probes in found])
        ranked = table.sort_values("r2_new_values", ascending=False, kind="stable")
        best = ranked.drop_duplicates(["task", "probe", "variable"]).sort_index()
        run.table("probes", table)
        run.table("circles", tt.stacked([probes.circles for probes in found]))
        run.table("best", best, "Each probe where it does best on new values", rows=len(best))
        run.summary(
            {f"probes/{r.task}/{r.probe}/{r.variable}": r.r2_new_values for r in best.itertuples()}
        )


if __name__ == "__main__":
    tt.launch(__name__)
