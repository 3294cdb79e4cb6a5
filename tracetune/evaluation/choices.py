"""Answering by the likelihood of each option, which has more power than a small model's replies."""

from collections.abc import Sequence

from tracetune.data.example import Example
from tracetune.engine.engine import Engine
from tracetune.engine.likelihood import log_likelihoods, scored
from tracetune.errors import InputError
from tracetune.model.tokens import shared_length
from tracetune.progress import track


def continuations(example: Example) -> list[tuple[str, str]]:
    """For each option, a context and the text to score, as lm-evaluation-harness has them.

    An option fills a blank, and the rest of the sentence is scored. Otherwise it follows "A:".
    """
    if example.kind == "open":
        raise InputError(f"{example.text!r} has no options to score. Use --scoring generate.")
    before, blank, after = example.context.partition("_")
    if example.choices and blank and after.strip() and "_" not in after:
        return [(before + choice, f" {after.strip()}") for choice in example.choices]
    return [(f"Q: {example.text}\nA:", f" {text}") for text in example.choices or example.options]


def option_likelihoods(engine: Engine, examples: Sequence[Example]) -> list[list[float]]:
    """Summed log-probabilities, with no worked examples and no chat template."""
    pairs = [pair for example in examples for pair in continuations(example)]
    contexts, wholes = (
        engine.model.tokenizer(texts).input_ids
        for texts in ([context for context, _ in pairs], list(map("".join, pairs)))
    )
    branches = (
        scored(tuple(whole), max(1, shared_length(context, whole[:-1])))
        for context, whole in zip(contexts, wholes, strict=True)
    )
    sums = (float(each.sum()) for each in log_likelihoods(engine, branches))
    shown = track(examples, "Scoring options", len(examples))
    return [[next(sums) for _ in example.options] for example in shown]


def likeliest(engine: Engine, examples: Sequence[Example]) -> list[str]:
    scores = zip(examples, option_likelihoods(engine, examples), strict=True)
    return [example.options[own.index(max(own))] for example, own in scores]
