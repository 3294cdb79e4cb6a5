"""Putting questions to a model."""

from collections.abc import Iterator, Sequence

from tracetune.data.example import Example
from tracetune.data.prompts import Prompter
from tracetune.engine.decoding import Choose, generate, greedy
from tracetune.engine.engine import Engine
from tracetune.journal import close_journal, journaled


def replies(
    engine: Engine,
    prompter: Prompter,
    examples: Sequence[Example],
    max_new_tokens: int,
    choose: Choose = greedy,
) -> list[str]:
    """The model's rationale and answer for each question. It stops once it has answered."""
    prompts = [prompter.encode(example) for example in examples]

    def answer(indexes: list[int]) -> Iterator[tuple[int, str]]:
        ended = generate(
            engine,
            [prompts[index] for index in indexes],
            max_new_tokens,
            lambda at, reply: prompter.is_finished(examples[indexes[at]], reply),
            choose,
        )
        return ((at, prompter.reply_text(reply)) for at, reply in ended)

    if choose is not greedy:
        close_journal()
    return journaled("Answering", list(zip(prompts, examples, strict=True)), answer)
