"""Teach a tiny model the cyclic tasks from scratch, to have something to analyse on a CPU."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.cyclic.settings import TaskSettings
from tracetune.settings import POSITIVE, RunSettings


@dataclass(frozen=True, kw_only=True)
class Settings(TaskSettings, RunSettings):
    hold_out: float = 0.08
    """The share of each task's (input, offset) pairs that is never taught."""
    layers: Annotated[int, POSITIVE] = 4
    """The model's blocks."""
    width: Annotated[int, POSITIVE] = 96
    """The width of its residual stream, a multiple of 8."""
    epochs: Annotated[int, POSITIVE] = 70
    """Passes over the taught pairs."""
    batch_size: Annotated[int, POSITIVE] = 128
    """Prompts in each step."""
    lr: Annotated[float, POSITIVE] = 1.5e-3
    """AdamW's peak learning rate."""
    weight_decay: float = 0.5
    """AdamW's weight decay, which favours a rule over a table."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 8 or self.hold_out >= 1:
            raise tt.InputError("Make --width a multiple of 8, and --hold_out less than 1.")


def main(settings: Settings) -> None:
    with tt.open_run("train toy", settings) as run:
        tasks = settings.load_tasks()
        model = tt.toy_model(tasks, settings.layers, settings.width, settings)
        recipe = tt.Recipe(
            method="sft",
            schedule="cosine",
            warmup_steps=50,
            checkpoint_every=500,
            **{
                n: getattr(settings, n)
                for n in ("epochs", "batch_size", "lr", "weight_decay", "seed")
            },
        )
        lessons = tt.toy_lessons(model, tasks, settings.hold_out, settings)
        trainer = tt.Trainer(model, lessons, recipe=recipe, checkpoints=run.checkpoints)
        run.note(
            f"This model has {model.tuned_parameters:,} parameters, and is taught these tasks from "
            "scratch. What is found in it says nothing about pretrained models."
        )
        trainer.resume()
        for metrics in trainer.steps():
            if trainer.step % 20 == 0 or trainer.done:
                run.log(metrics)

        trainer.save(run.draft / "model")
        table = tt.toy_accuracy(model, tasks, settings.hold_out, settings)
        run.table("accuracy", table, "Accuracy, with 95% intervals", rows=len(table))
        run.figure("training", tt.figures.history(run.history()))
        run.summary(
            {f"toy/{r.task}/{r.pairs.replace(' ', '_')}": r.accuracy for r in table.itertuples()}
        )


if __name__ == "__main__":
    tt.launch(__name__)
