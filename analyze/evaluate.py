"""Measure the accuracy of greedy few-shot rationales, in and out of domain."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.settings import PATH, DataSettings, Scoring, Split, Work


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    split: Split = "test"
    """The split of --data to answer."""
    scoring: Scoring = "generate"
    """Parse the model's reply, or take the option whose text it finds likeliest."""
    steering: Annotated[str | None, PATH] = None
    """Answer while steered by the steering.json that `steer sweep` wrote."""

    def work(self) -> list[Work]:
        return ["generation" if self.scoring == "generate" else "analysis"]


def main(settings: Settings) -> None:
    with tt.open_run("analyze evaluate", settings) as run:
        sets = [settings.load_questions(settings.split), *settings.load_ood()]
        run.note(*(note for questions in sets for note in questions.notes))
        steering = tt.Steering.load(settings.steering) if settings.steering else None
        evaluation = tt.evaluate(
            settings.load_model(*sets, steering),
            *sets,
            max_new_tokens=settings.max_new_tokens,
            scoring=settings.scoring,
            steering=steering,
        )

        run.save(evaluation.save)
        run.table("accuracy", evaluation.table(), "Accuracy, with 95% intervals", rows=len(sets))
        run.table("predictions", evaluation.predictions())
        run.summary(evaluation.metrics())


if __name__ == "__main__":
    tt.launch(__name__)
