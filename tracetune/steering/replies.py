"""Answering questions while steered."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracetune.data.answers import parse_answer, reasoning
from tracetune.data.example import Example
from tracetune.data.prompts import Prompter
from tracetune.engine.decoding import generate
from tracetune.engine.engine import Engine
from tracetune.evaluation.answering import replies
from tracetune.interpret.objects import find_object
from tracetune.model.tokens import Tokens, shared_length
from tracetune.progress import track
from tracetune.steering.vector import Steering


@dataclass(frozen=True)
class Attempt:
    """A question and the model's own reply."""

    example: Example
    prompt: Tokens
    question: int
    """The token at which the question starts, after the worked examples."""
    reply: str = ""
    said: Tokens | None = None
    """The reply's tokens up to its object, if it has one."""
    before: str = ""
    """The text of those."""


def attempts(
    engine: Engine, prompter: Prompter, examples: Sequence[Example], max_new_tokens: int
) -> list[Attempt]:
    texts = replies(engine, prompter, examples, max_new_tokens)
    return [attempt(prompter, *pair) for pair in zip(examples, texts, strict=True)]


def attempt(prompter: Prompter, example: Example, reply: str = "") -> Attempt:
    asked, parsed = prompter.passage(example, ""), parse_answer(example, reply)
    start = example, asked.tokens, asked.token_at(asked.question), reply
    mention = find_object(example, reasoning(reply, parsed), parsed.value if parsed else None)
    if mention is None:
        return Attempt(*start)
    before = reply[: mention.start]
    tokens = prompter.encode(example, before.rstrip(" "))
    return Attempt(*start, tokens[shared_length(asked.tokens, tokens) :], before)


def steered_replies(
    engine: Engine,
    prompter: Prompter,
    trials: Sequence[tuple[Attempt, Steering | None]],
    max_new_tokens: int,
) -> list[str]:
    """With no vector, or no object to steer at, the reply is the attempt's own."""
    texts, jobs = [one.reply for one, _ in trials], []
    for index, (one, steering) in enumerate(trials):
        said = one.said if steering and steering.where == "object" else ()
        if steering and said is not None and len(said) < max_new_tokens:
            jobs.append((index, said, steering.prompt(one.prompt + said, one.question)))

    def finished(job: int, reply: list[int]) -> bool:
        index, said, _ = jobs[job]
        full = len(said) + len(reply) == max_new_tokens
        return full or prompter.is_finished(trials[index][0].example, [*said, *reply])

    longest = max_new_tokens - min((len(said) for _, said, _ in jobs), default=0)
    ended = generate(engine, [prompt for *_, prompt in jobs], longest, finished)
    for job, reply in track(ended, "Steering", len(jobs)):
        index, said, _ = jobs[job]
        texts[index] = prompter.reply_text([*said, *reply])
    return texts


def replies_under(
    steering: Steering,
    engine: Engine,
    prompter: Prompter,
    examples: Sequence[Example],
    max_new_tokens: int,
) -> list[str]:
    """To steer at the object, the model first answers unsteered, to show where that is."""
    steering.require_fit(engine.model)
    made = (
        attempts(engine, prompter, examples, max_new_tokens)
        if steering.where == "object"
        else [attempt(prompter, example) for example in examples]
    )
    return steered_replies(engine, prompter, [(one, steering) for one in made], max_new_tokens)
