"""Measure the accuracy of greedy few-shot rationales, in and out of domain."""

from dataclasses import dataclass

import tracetune as tt
from tracetune.settings import DataSettings, Split


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    split: Split = "test"
    """The split of --data to answer."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze evaluate", settings) as run:
        sets = [settings.load_questions(settings.split), *settings.load_ood()]
        run.note(*(note for questions in sets for note in questions.notes))
        evaluation = tt.evaluate(
            settings.load_model(), *sets, max_new_tokens=settings.max_new_tokens
        )

        run.save(evaluation.save)
        run.table("accuracy", evaluation.table(), "Accuracy, with 95% intervals", rows=len(sets))
        run.table("predictions", evaluation.predictions())
        run.summary(evaluation.metrics())


if __name__ == "__main__":
    tt.launch(__name__)
