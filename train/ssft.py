"""Fine-tune the heads and MLPs of a mask, or train one of the baselines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tracetune as tt
from tracetune.settings import INCIDENTAL, PATH, POSITIVE, DataSettings, Recipe, Work


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe, DataSettings):
    mask: Annotated[str | None, PATH] = None
    """The mask.json that `analyze mask` wrote, or its random_mask.json."""
    rationales: Annotated[str | None, PATH] = None
    """The rationales.jsonl that `train rationales` wrote. Questions without one are left out."""
    validation: float = 0.0
    """A share of the training questions to hold out and measure on, in place of the test set."""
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

    def work(self) -> list[Work]:
        return ["training", "generation", "analysis"] if self.monitor_every else ["training"]


def main(settings: Settings) -> None:
    if settings.dry_run:
        estimate(settings)
        return
    with tt.open_run("train ssft", settings) as run:
        questions, held_out = load_data(settings)
        mask = tt.Mask.load(settings.mask) if settings.mask else None
        model = tt.load_model(
            settings.model,
            device=settings.device,
            dtype=settings.dtype,
            for_training=True,
            inputs=[tt.Asking(questions), mask],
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
        monitor = make_monitor(settings, trainer, questions, held_out)

        def measure() -> None:
            if monitor and (trainer.done or trainer.step % settings.monitor_every == 0):
                run.log(monitor.measure())
                if monitor.latest:
                    run.figure("lens", monitor.latest.figure(), trainer.step)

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


def estimate(settings: Settings) -> None:
    made = settings.mask and Path(settings.mask).exists()
    mask = tt.Mask.load(settings.mask) if settings.mask and made else None
    table = tt.dry_run(settings.model, mask, settings, settings.dtype)
    tt.print_table("Dry run" if made else "Dry run, with no mask: 32 heads and one MLP", table)


def load_data(settings: Settings) -> tuple["tt.Questions", "tt.Questions | None"]:
    """The questions to train on, and those to measure accuracy on, if there are any."""
    questions = settings.load_questions("train", settings.rationales)
    if settings.validation:
        return tt.split_off(questions, settings.validation)
    tested = tt.has_test_split(settings.data, settings.test, settings.hold_out)
    return questions, settings.load_questions("test") if tested else None


def make_monitor(
    settings: Settings,
    trainer: "tt.Trainer",
    questions: "tt.Questions",
    held_out: "tt.Questions | None",
) -> "tt.Monitor | None":
    if not settings.monitor_every:
        return None
    return tt.Monitor(
        trainer,
        questions,
        held_out,
        settings.load_ood(),
        limit=settings.monitor_limit,
        drift_text=settings.drift_text,
        max_new_tokens=settings.max_new_tokens,
    )


def merge(settings: Settings, run: "tt.Run", trainer: "tt.Trainer", folder: Path) -> None:
    base = tt.load_model(settings.model, device="cpu", dtype="float32")
    dtype = trainer.model.precision.analysis
    lost = tt.export_merged(base, run.draft / "adapter", folder, dtype)
    run.note(f"Merging in {dtype} adds rounding error {lost:.1%} the size of the update.")


if __name__ == "__main__":
    tt.launch(__name__)
