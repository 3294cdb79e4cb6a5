"""Rationales for questions that have none. One is kept only if it reaches the right answer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from tracetune import ranks
from tracetune.assistant import Assistant
from tracetune.data.answers import is_correct, parse_answer, reasoning
from tracetune.data.example import Example, Questions
from tracetune.data.prompts import Prompter, conversation
from tracetune.engine.decoding import sampled
from tracetune.engine.engine import Engine
from tracetune.evaluation.answering import replies
from tracetune.model.model import Model
from tracetune.progress import track
from tracetune.settings import MAX_NEW_TOKENS

_REQUESTS_AT_ONCE = 4


def write_rationales(
    writer: Model | Assistant,
    questions: Questions,
    *,
    attempts: int = 4,
    temperature: float = 0.7,
    max_new_tokens: int = MAX_NEW_TOKENS,
    seed: int = 0,
) -> list[Example]:
    """The questions that had a rationale or got one. The writer is never shown the label."""

    def from_assistant(assistant: Assistant, examples: Sequence[Example]) -> list[str | None]:
        def ask(example: Example) -> str | None:
            return assistant.ask(
                conversation(questions.shots, example),
                partial(_sound, example),
                attempts=attempts,
                seed=seed * attempts,
                temperature=temperature,
                max_tokens=max_new_tokens,
            )

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(track(pool.map(ask, examples), "Asking the assistant", len(examples)))

    def from_model(model: Model, examples: Sequence[Example]) -> list[str | None]:
        engine, prompter = Engine(model), Prompter(model, questions.shots)
        sample = sampled(model.device, seed * ranks.count() + ranks.index(), temperature)
        found: list[str | None] = [None] * len(examples)
        for _ in range(attempts):
            unsolved = [index for index, rationale in enumerate(found) if rationale is None]
            texts = replies(
                engine, prompter, [examples[i] for i in unsolved], max_new_tokens, sample
            )
            for index, text in zip(unsolved, texts, strict=True):
                found[index] = _sound(examples[index], text)
        return found

    write = (
        partial(from_model, writer)
        if isinstance(writer, Model)
        else partial(from_assistant, writer)
    )
    written = iter(ranks.spread(write, [e for e in questions.examples if not e.rationale]))
    examples = (
        replace(e, rationale=e.rationale or next(written) or "") for e in questions.examples
    )
    return [example for example in examples if example.rationale]


def _sound(example: Example, reply: str) -> str | None:
    answer = parse_answer(example, reply)
    if answer is None or not answer.lead or not is_correct(example, answer.value):
        return None
    return reasoning(reply, answer) or None
