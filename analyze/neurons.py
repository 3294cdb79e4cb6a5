"""Find the neurons that write into a task's output subspace, ablate them, and export a mask."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.cyclic.settings import CycleSettings
from tracetune.settings import PATH


@dataclass(frozen=True, kw_only=True)
class Settings(CycleSettings):
    subspaces: Annotated[str, PATH]
    """The folder that `analyze das` wrote."""
    threshold: float | None = None
    """The share of a neuron's output that must lie in it. By default 0.4, or 1.5 × chance."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze neurons", settings) as run:
        subspaces = tt.Subspaces.load(settings.subspaces)
        studies = [
            tt.study_neurons(problems, subspaces, settings.threshold, settings.seed)
            for problems in settings.load_problems(run, subspaces)
        ]
        scores = tt.stacked([study.scores for study in studies])
        ablations = tt.stacked([study.ablations for study in studies])
        thresholds = tt.stacked([study.thresholds for study in studies])
        by_sum = tt.stacked([study.by_sum for study in studies])

        run.table("neurons", scores)
        run.table("ablations", ablations, "Accuracy under ablation", rows=len(ablations))
        run.table("thresholds", thresholds)
        run.figure("neurons", tt.cycle_figures.neurons(scores, thresholds))
        if len(studies) > 1:
            alike = scores.pivot(index="neuron", columns="task", values="score").corr()
            run.table(
                "correlations", alike.reset_index(), "Correlation of the scores between tasks"
            )
        run.summary(
            {
                f"neurons/{r.task}/{r.ablation.replace(' ', '_')}": r.accuracy
                for r in ablations.itertuples()
            }
        )
        if scores.selected.any():
            run.table("by_sum", by_sum)
            run.figure("by_sum", tt.cycle_figures.by_sum(by_sum))
            run.save(
                tt.Mask((), (subspaces.layer,), subspaces.model).save, "mask.json", artifact="mask"
            )
            run.note(f"mask.json holds MLP {subspaces.layer}, for `train ssft`.")
        else:
            run.note("No neuron scores above the threshold, so there is no mask.")


if __name__ == "__main__":
    tt.launch(__name__)
