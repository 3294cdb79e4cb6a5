"""Fine-tune the heads and MLPs of a mask, or train one of the baselines."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tracetune as tt
from tracetune.settings import INCIDENTAL, PATH, POSITIVE, DataSettings, Recipe


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe, DataSettings):
    mask: Annotated[str | None, PATH] = None
    """The mask.json that `analyze mask` wrote, or its random_mask.json."""
    monitor_every: Annotated[int, INCIDENTAL] = 25
    """Steps between measurements of accuracy, drift and the lens. 0 turns them off."""
    monitor_limit: Annotated[int, POSITIVE, INCIDENTAL] = 32
    """Questions of each set in such a measurement."""
    drift_text: Annotated[str | None, INCIDENTAL] = None
    """A text file to measure drift on. By default, a few built-in paragraphs."""
    merge: bool = False
    """Also write merged/, a whole model that transformers loads without PEFT."""
    dry_run: Annotated[bool, INCIDENTAL] = False
    """Print the tuned parameters and the estimated memory, and load no weights."""


def main(settings: Settings) -> None:
    if settings.dry_run:
        made = (
            tt.Mask.load(settings.mask) if settings.mask and Path(settings.mask).exists() else None
        )
        title = "Dry run" if made else "Dry run, with no mask yet: assuming 32 heads and one MLP"
        tt.print_table(title, tt.dry_run(settings.model, made, settings, settings.dtype))
        return
    with tt.open_run("train ssft", settings) as run:
        questions = settings.load_questions("train")
        mask = tt.Mask.load(settings.mask) if settings.mask else None
        model = tt.load_model(
            settings.model, device=settings.device, dtype=settings.dtype, for_training=True
        )
        trainer = tt.Trainer(
            model,
            questions,
            mask,
            settings,
            checkpoints=run.checkpoints,
            start_from=settings.adapter,
        )
        run.note(*questions.notes, *trainer.notes)
        monitor = make_monitor(settings, model, questions, mask) if settings.monitor_every else None

        def measure() -> None:
            if monitor and (trainer.done or trainer.step % settings.monitor_every == 0):
                run.log({"train/step": trainer.step, **monitor.measure()})
                if monitor.latest:
                    run.figure("lens", tt.figures.lens(monitor.latest), trainer.step)

        if trainer.resume():
            run.note(f"Resumed after step {trainer.step}.")
        measure()
        for metrics in trainer.steps():
            run.log(metrics)
            measure()

        trainer.save(run.draft / "adapter")
        if settings.method != "sft":
            run.artifact("adapter", "adapter")
        history = run.history()
        run.figure("training", tt.figures.history(history))
        if monitor and monitor.before and monitor.latest:
            curves = {"before": monitor.before, "after": monitor.latest}
            run.figure("lens_before_and_after", tt.figures.lens(curves))
        run.summary({**history.ffill().iloc[-1], "train/parameters": model.tuned_parameters})
        if settings.merge:
            run.save(lambda folder: merge(settings, run, trainer, folder), "merged")


def make_monitor(
    settings: Settings, model: "tt.Model", questions: "tt.Questions", mask: "tt.Mask | None"
) -> "tt.Monitor":
    tests = []
    if tt.has_test_split(settings.data, settings.test, settings.hold_out):
        tests = [replace(settings, limit=None).load_questions("test")]
    return tt.Monitor(
        model,
        tests[0] if tests else questions,
        tests + settings.load_ood(),
        mlps=mask.mlps if mask else (),
        limit=settings.monitor_limit,
        drift_text=settings.drift_text,
        max_new_tokens=settings.max_new_tokens,
    )


def merge(settings: Settings, run: "tt.Run", trainer: "tt.Trainer", folder: Path) -> None:
    base = tt.load_model(settings.model, device="cpu", dtype="float32")
    lost = tt.export_merged(base, run.draft / "adapter", folder, trainer.dtype)
    run.note(f"Merging in {trainer.dtype} adds rounding error {lost:.1%} the size of the update.")


if __name__ == "__main__":
    tt.launch(__file__)
