"""Sort wrong answers into reference, logic, conclusion and concept errors."""

from dataclasses import dataclass

import tracetune as tt
from tracetune.settings import AssistantSettings, DataSettings, Split, Work


@dataclass(frozen=True, kw_only=True)
class Settings(AssistantSettings, DataSettings):
    split: Split = "test"
    """The split to answer."""

    def work(self) -> list[Work]:
        return ["generation", "analysis"]


def main(settings: Settings) -> None:
    with tt.open_run("analyze failures", settings) as run:
        questions = settings.load_questions(settings.split)
        failures = tt.explain_failures(
            settings.load_model(questions),
            questions,
            settings.load_assistant(),
            settings.max_new_tokens,
        )

        run.note(*questions.notes, failures.describe())
        run.table("failures", failures.table)
        run.table("counts", failures.counts(), "Wrong answers by kind")
        run.figure("failures", failures.figure())
        if failures.curves:
            run.figure("lens_wrong_object", failures.curves.figure("wrong_object"))
        run.summary(failures.metrics())


if __name__ == "__main__":
    tt.launch(__name__)
