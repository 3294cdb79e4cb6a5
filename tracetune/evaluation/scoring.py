"""Accuracy, of greedy few-shot rationales or of the likeliest option."""

from collections.abc import Sequence
from functools import partial

from tracetune import ranks
from tracetune.data.answers import is_correct, stated
from tracetune.data.example import Example, Questions
from tracetune.data.prompts import Prompter
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.evaluation.answering import replies
from tracetune.evaluation.choices import likeliest
from tracetune.evaluation.results import Evaluation, Record
from tracetune.model.model import Model
from tracetune.settings import MAX_NEW_TOKENS, Scoring
from tracetune.steering.replies import replies_under
from tracetune.steering.vector import Steering


def evaluate(
    model: Model,
    *sets: Questions,
    max_new_tokens: int = MAX_NEW_TOKENS,
    scoring: Scoring = "generate",
    steering: Steering | None = None,
) -> Evaluation:
    """Answer every question. The first set is in domain, and the others are out of domain."""
    names = [questions.name for questions in sets]
    if len(set(names)) < len(names):
        raise InputError(f"Two of the sets {names} have one name. Drop one, or rename its file.")
    if steering and scoring == "likelihood":
        raise InputError("Steering acts on replies. Drop it, or use --scoring generate.")
    engine, records = Engine(model), list[Record]()
    for questions in sets:
        if scoring == "likelihood":
            chosen = ranks.spread(partial(likeliest, engine), questions.examples)
            records += map(
                partial(_record, questions.name, ""), questions.examples, chosen, strict=True
            )
            continue
        prompter = Prompter(model, questions.shots)
        reply = partial(replies_under, steering) if steering else replies
        answer = partial(reply, engine, prompter, max_new_tokens=max_new_tokens)
        texts: Sequence[str] = ranks.spread(answer, questions.examples)
        for example, text in zip(questions.examples, texts, strict=True):
            records.append(_record(questions.name, text, example, stated(example, text)))
    return Evaluation(records, model.identity.name, model.tuned_parameters)


def _record(name: str, reply: str, example: Example, prediction: str | None) -> Record:
    correct = is_correct(example, prediction)
    return Record(
        name, example.text, list(example.choices), example.answer, prediction, correct, reply
    )
