"""Counterfactuals: the same words about another subject, on which the model predicts otherwise."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import torch

from tracetune.data.example import Example
from tracetune.data.prompts import Prompter
from tracetune.engine.engine import Engine
from tracetune.interpret.objects import phrase
from tracetune.model.tokens import Tokens

_ATTEMPTS = 6
_CLOSE = 1.0
"""Swaps are tried with fast products, and again exactly where the lead is smaller than this."""


@dataclass(frozen=True)
class Story:
    """A question and the start of a reply, after which the model predicts `target`."""

    example: Example
    said: str
    tail: Tokens
    """Tokens after `said` that do not yet tell the object from its candidates."""
    target: int


@torch.no_grad()
def counterfactuals(
    engine: Engine,
    prompter: Prompter,
    stories: Sequence[Story],
    donors: Sequence[Example],
    seed: int = 0,
) -> list[Tokens | None]:
    """For each story, the first swap with a donor that changes the model's top token."""
    found: list[Tokens | None] = [None] * len(stories)
    swaps = [_swaps(story, donors, seed) for story in stories]
    fast = engine.model.precision.fast
    rough = engine if fast == engine.dtype else Engine(engine.model, dtype=fast)
    for _ in range(_ATTEMPTS):
        tried = {
            index: prompter.encode(*swap) + story.tail
            for index, story in enumerate(stories)
            if found[index] is None and (swap := next(swaps[index], None))
        }
        tried = {
            i: tokens for i, tokens in tried.items() if len(tokens) <= engine.model.anatomy.context
        }
        leads = _leads(rough, tried, stories)
        if rough is not engine:
            close = {index: tried[index] for index, lead in leads.items() if abs(lead) < _CLOSE}
            leads |= _leads(engine, close, stories)
        for index in [index for index, lead in leads.items() if lead < 0]:
            found[index] = tried[index]
    return found


def _leads(engine: Engine, texts: dict[int, Tokens], stories: Sequence[Story]) -> dict[int, float]:
    """By how much each story's target leads every other token's logit, after its text."""
    leads = {}
    for index, logits in zip(texts, engine.next_logits(texts.values()), strict=True):
        (first, second), (top, _) = (part.tolist() for part in logits.topk(2))
        target = stories[index].target
        leads[index] = float(logits[target]) - (second if top == target else first)
    return leads


def _swaps(story: Story, donors: Sequence[Example], seed: int) -> Iterator[tuple[Example, str]]:
    example = story.example
    parts = [part for part in ("context", "subject") if getattr(example, part)] or ["question"]
    # Seeded by the question, so that the draw is the same on any number of processes.
    drawn = random.Random(f"{seed} {example.key}").sample(donors, min(len(donors), 8 * _ATTEMPTS))
    tried = {getattr(example, part).casefold() for part in parts} | {""}
    for part, donor in zip(cycle(parts), drawn):
        if (new := getattr(donor, part)).casefold() in tried:
            continue
        tried.add(new.casefold())
        if part != "subject":
            yield replace(example, **{part: new}), story.said
            continue
        question, context, said = (
            new.join(phrase(example.subject).split(text))
            for text in (example.question, example.context, story.said)
        )
        yield replace(example, question=question, context=context), said
