"""What a study measures of one model, question by question."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from tracetune import ranks
from tracetune.data.example import Example, Questions
from tracetune.data.prompts import Prompter
from tracetune.engine.engine import Engine
from tracetune.engine.likelihood import log_likelihoods, scored
from tracetune.evaluation.scoring import evaluate
from tracetune.model.model import Model
from tracetune.settings import MAX_NEW_TOKENS, Scoring
from tracetune.stored import read_stored, write_stored
from tracetune.tuning.monitor import Drift

type Values = dict[str, list[float]]
"""For each set, a value for each question. The first set is in domain."""


@dataclass(frozen=True)
class Measures:
    parameters: int
    values: dict[str, Values]
    """By measure: `generate` and `likelihood` accuracy, rationale `loss`, and `drift`."""

    def means(self) -> dict[str, float]:
        return {
            f"study/{measure}/{name}": fmean(values)
            for measure, sets in self.values.items()
            for name, values in sets.items()
        }

    def save(self, folder: Path) -> None:
        write_stored(folder / "measures.json", asdict(self))

    @classmethod
    def load(cls, folder: str | Path) -> "Measures":
        with read_stored(Path(folder, "measures.json"), "train study") as saved:
            return cls(saved["parameters"], saved["values"])


def rationale_losses(model: Model, questions: Questions) -> Values:
    """In nats a token, on what training puts its loss on."""
    prompter = Prompter(model, questions.shots)

    def work(examples: Sequence[Example]) -> list[float]:
        branches = (scored(*prompter.lesson(example)) for example in examples)
        return [-float(each.mean()) for each in log_likelihoods(Engine(model), branches)]

    return {questions.name: ranks.spread(work, questions.examples)}


def accuracies(
    model: Model,
    sets: Sequence[Questions],
    scoring: Scoring = "generate",
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> Values:
    found = evaluate(model, *sets, max_new_tokens=max_new_tokens, scoring=scoring)
    return {name: [float(r.correct) for r in records] for name, records in found.sets.items()}


def measure_model(
    model: Model,
    sets: Sequence[Questions],
    validation: Questions,
    drift: Drift,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> Measures:
    """The first set is in domain. Likelihood accuracy needs every question to have options."""
    with model.measuring():
        values = {"generate": accuracies(model, sets, "generate", max_new_tokens)}
        if all(example.options for questions in sets for example in questions.examples):
            values["likelihood"] = accuracies(model, sets, "likelihood")
        values |= {
            "loss": rationale_losses(model, sets[0]),
            "validation accuracy": accuracies(model, [validation], "generate", max_new_tokens),
            "validation loss": rationale_losses(model, validation),
            "drift": {"plain text": [drift.measure()]},
        }
    return Measures(model.tuned_parameters, values)
