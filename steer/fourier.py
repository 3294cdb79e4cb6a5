"""Steer a task's sum with the Fourier probes of addition."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.cyclic.settings import CycleSettings
from tracetune.settings import POSITIVE


@dataclass(frozen=True, kw_only=True)
class Settings(CycleSettings):
    layers: tuple[int, ...] = ()
    """The blocks after which to steer. By default, where the sum reaches the last token."""
    periods: tuple[int, ...] = (2, 5, 10, 20, 50, 100)
    """Those of the probes. `analyze probes --task addition` shows which a model has."""
    strengths: tuple[float, ...] = (1.0, 2.0, 5.0, 10.0)
    """The radii to write, as multiples of those that the probes read."""
    prompts: Annotated[int, POSITIVE] = 64
    """How many of each task to steer. Half choose the settings, and half test them."""


def main(settings: Settings) -> None:
    with tt.open_run("steer fourier", settings) as run:
        tasks = settings.load_problems(run)
        addition = next(
            (each for each in tasks if not each.task.cyclic), None
        ) or tt.pose_for_study(
            tasks[0].engine.model, tt.load_task("addition", settings.largest), settings
        )
        probes = tt.sum_probes(addition, settings.layers, settings.periods, settings.seed)
        sweeps, tables = zip(
            *(
                tt.steer_sums(each, probes, settings.strengths, settings.prompts, settings.seed)
                for each in tasks
            ),
            strict=True,
        )

        quality = tt.stacked([each.quality for each in probes])
        run.table(
            "probes", quality, "Held-out R² of the probes of addition's sum", rows=len(quality)
        )
        run.sweep(tt.Sweep.joined(sweeps), "Each method's best setting on new prompts, in %")
        run.table("answers", answers := tt.stacked(tables))
        run.figure("answers", tt.cycle_figures.steered(answers))


if __name__ == "__main__":
    tt.launch(__name__)
