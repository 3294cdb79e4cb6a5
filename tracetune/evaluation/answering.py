"""Putting questions to a model."""

from collections.abc import Sequence

from tracetune.data.example import Example
from tracetune.data.prompts import Prompter
from tracetune.engine.decoding import Choose, generate, greedy
from tracetune.engine.engine import Engine
from tracetune.progress import track


def replies(
    engine: Engine,
    prompter: Prompter,
    examples: Sequence[Example],
    max_new_tokens: int,
    choose: Choose = greedy,
) -> list[str]:
    """The model's rationale and answer for each question. It stops once it has answered."""
    ended = generate(
        engine,
        [prompter.encode(example) for example in examples],
        max_new_tokens,
        lambda index, reply: prompter.is_finished(examples[index], reply),
        choose,
    )
    texts = {i: prompter.reply_text(reply) for i, reply in track(ended, "Answering", len(examples))}
    return [texts[index] for index in range(len(examples))]
