"""Steer the residual stream along SAE features and controls, and count the answers repaired."""

from dataclasses import dataclass, replace
from typing import Annotated

import tracetune as tt
from tracetune.sae.settings import SaeSettings
from tracetune.settings import PATH, POSITIVE, DataSettings, Split, Work
from tracetune.steering.settings import SweepOptions


@dataclass(frozen=True, kw_only=True)
class Settings(SweepOptions, SaeSettings, DataSettings):
    mask: Annotated[str | None, PATH] = None
    """Steer after the layers of its MLPs, unless --layers names others."""
    split: Split = "train"
    """Half of its subjects choose the settings, and the other half test them."""
    limit: Annotated[int | None, POSITIVE] = 200
    """Use only the first so many questions."""

    def work(self) -> list[Work]:
        return ["generation", "analysis"]


def main(settings: Settings) -> None:
    with tt.open_run("steer sweep", settings) as run:
        questions = settings.load_questions(settings.split)
        mask = tt.Mask.load(settings.mask) if settings.mask else tt.Mask((), ())
        sae = settings.read_sae()
        model = settings.load_model(questions, mask, sae)
        options = replace(settings, layers=settings.layers or mask.mlps)
        result = tt.sweep_repairs(model, sae, questions, options, settings.max_new_tokens)

        run.note(*questions.notes, *result.notes)
        run.sweep(result.sweep, "Each direction's best setting on new questions, in %")
        changed = result.sweep.trials.query("split == 'report' and steered != unsteered")
        shown = changed.sort_values("gain", ascending=False, kind="stable")
        columns = ["direction", "question", "unsteered", "steered", "gain"]
        run.table("examples", shown[columns], "Replies that changed", rows=5)
        if result.steering:
            run.save(result.steering.save, "steering.json", artifact="steering")
            run.note(f"steering.json holds the best that needs no oracle: {result.steering.name}.")


if __name__ == "__main__":
    tt.launch(__name__)
