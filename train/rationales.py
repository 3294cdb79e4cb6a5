"""Write rationales for training questions that have none, with a local model or an assistant."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import tracetune as tt
from tracetune.settings import PATH, POSITIVE, AssistantSettings, DataSettings, Work


@dataclass(frozen=True, kw_only=True)
class Settings(AssistantSettings, DataSettings):
    model: Annotated[str, PATH] = ""
    """The local model to sample from. It is not used if an assistant is named."""
    attempts: Annotated[int, POSITIVE] = 4
    """Tries at each question, until one reaches the right answer."""
    temperature: Annotated[float, POSITIVE] = 0.7
    """The sampling temperature."""

    def work(self) -> list[Work]:
        return [] if self.assistant_url else ["generation"]


def main(settings: Settings) -> None:
    with tt.open_run("train rationales", settings) as run:
        questions = settings.load_questions("train")
        run.note(*questions.notes)
        explained = tt.write_rationales(
            settings.load_assistant() or settings.load_model(questions),
            questions,
            attempts=settings.attempts,
            temperature=settings.temperature,
            max_new_tokens=settings.max_new_tokens,
            seed=settings.seed,
        )

        run.save(partial(tt.save_questions, explained), "rationales.jsonl", artifact="dataset")
        had = sum(bool(example.rationale) for example in questions.examples)
        written, missing = len(explained) - had, len(questions.examples) - len(explained)
        run.note(
            f"{written} rationales are model-written, and {had} came with the data. "
            f"{missing} questions got none that reaches the right answer, and are left out."
        )
        run.summary({"rationales/written": written, "rationales/missing": missing})


if __name__ == "__main__":
    tt.launch(__name__)
