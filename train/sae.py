"""Train Top-K sparse autoencoders on MLP outputs or the residual stream."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import tracetune as tt
from tracetune.sae.settings import SaeRecipe
from tracetune.settings import INCIDENTAL, PATH, ModelSettings, Work

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Settings(SaeRecipe, ModelSettings):
    data: Annotated[tuple[str, ...], PATH]
    """Text files, folders of them, question sets by name, or Hub data sets to stream."""
    site: tuple[str, ...] = ()
    """Where to train one each, as blocks.8.hook_mlp_out or blocks.8.hook_resid_post."""
    mask: Annotated[str | None, PATH] = None
    """Train on the outputs of this mask's MLPs."""
    monitor_every: Annotated[int, INCIDENTAL] = 1000
    """Steps between measurements on the held-out text. There is always one at the end."""

    def work(self) -> list[Work]:
        return ["training", "analysis"]


def main(settings: Settings) -> None:
    with tt.open_run("train sae", settings) as run:
        mask = tt.Mask.load(settings.mask) if settings.mask else tt.Mask((), ())
        sites = [*map(tt.site_named, settings.site), *(tt.Site("mlp_out", at) for at in mask.mlps)]
        if not sites:
            raise tt.InputError("Give a --site, or a --mask that has an MLP.")
        tt.check_sources(settings.data)
        model = settings.load_model(mask)
        trainer = tt.SaeTrainer(model, settings.data, sites, settings, checkpoints=run.checkpoints)

        def measure() -> "pd.DataFrame":
            table = trainer.quality()
            values = table.set_index("site").stack()
            metrics = {f"sae/{site}/{name}": float(value) for (site, name), value in values.items()}
            run.log({"train/step": trainer.step, **metrics})
            run.summary(metrics)
            return table

        if trainer.resume():
            run.note(f"Resumed after step {trainer.step}.")
        for metrics in trainer.steps():
            run.log(metrics)
            every = settings.monitor_every
            if every and trainer.step % every == 0 and not trainer.done:
                measure()

        trainer.save(run.draft / "sae")
        run.artifact("sae", "sae")
        if trainer.batches.epochs > 1:
            run.note(
                f"The text is shorter than --tokens, and was read {trainer.batches.epochs} times."
            )
        run.table("quality", measure(), "On held-out text", rows=len(sites))
        run.figure("training", tt.figures.sae_history(run.history()))


if __name__ == "__main__":
    tt.launch(__name__)
