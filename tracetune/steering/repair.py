"""Steering a model's answers: how many failures are repaired, and how many successes broken."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from tracetune import ranks
from tracetune.data.answers import is_right
from tracetune.data.example import Questions
from tracetune.data.loading import split_off
from tracetune.data.prompts import Prompter
from tracetune.engine.branch import Site
from tracetune.engine.engine import Engine
from tracetune.engine.layout import check_site
from tracetune.engine.likelihood import log_likelihoods, scored
from tracetune.interpret.objects import phrase
from tracetune.model.model import Model
from tracetune.model.tokens import shared_length
from tracetune.sae.dictionary import Dictionary
from tracetune.settings import MAX_NEW_TOKENS
from tracetune.steering.directions import RANDOM, find_directions, right_object
from tracetune.steering.replies import Attempt, attempts, steered_replies
from tracetune.steering.settings import SweepOptions
from tracetune.steering.sweep import Outcome, Setting, Sweep, run_sweep
from tracetune.steering.vector import Steering


@dataclass(frozen=True)
class Repairs:
    sweep: Sweep
    steering: Steering | None
    """The best fixed feature or difference of means, by the choosing split."""
    notes: list[str]


def sweep_repairs(
    model: Model,
    sae: Dictionary,
    questions: Questions,
    options: SweepOptions | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> Repairs:
    """Layers × directions × strengths on half of the subjects, and the best on the other half."""
    options = options or SweepOptions()
    layers = options.layers or (sae.site.layer,)
    strengths = options.strengths or [k / 10 if options.relative else k for k in range(1, 11)]
    for layer in layers:
        check_site(model, Site("resid_post", layer))
    for feature in options.features:
        sae.require(feature)
    engine, prompter = Engine(model), Prompter(model, questions.shots)
    answer = partial(attempts, engine, prompter, max_new_tokens=max_new_tokens)
    first, second = (ranks.spread(answer, half.examples) for half in split_off(questions, 0.5))
    directions = find_directions(engine, prompter, sae, layers, first, first + second, options)

    def steering(one: Attempt, setting: Setting) -> Steering | None:
        name, layer, strength = setting
        if (vector := directions.get(name, layer, one.example)) is None:
            return None
        return Steering(
            vector, layer, strength, options.relative, options.where, model.identity, name
        )

    def run(trials: Sequence[tuple[Attempt, Setting]]) -> list[Outcome]:
        steered = [(one, steering(one, setting)) for one, setting in trials]
        texts = steered_replies(engine, prompter, steered, max_new_tokens)
        pairs = [(one, text) for (one, _), text in zip(trials, texts, strict=True)]
        perplexity = _perplexities(
            engine, prompter, [*pairs, *((one, one.reply) for one, _ in pairs)]
        )
        return [
            _outcome(one, text, perplexity[one, text] / perplexity[one, one.reply])
            for one, text in pairs
        ]

    names = [*directions.fixed, *directions.oracle]
    settings = [Setting(*values) for values in product(names, layers, map(float, strengths))]
    rates = ("repaired", "broken", "object_gained")
    sweep = run_sweep(settings, first, second, run, rates, ("perplexity_ratio",))
    fixed = [s for s in sweep.chosen if s.direction in directions.fixed.keys() - {RANDOM}]
    best = steering(first[0], fixed[0]) if fixed else None
    return Repairs(sweep, best, _describe(first, second, options, "difference of means" in names))


def _outcome(one: Attempt, text: str, perplexity_ratio: float) -> Outcome:
    before, after = is_right(one.example, one.reply), is_right(one.example, text)
    wanted = right_object(one.example)
    lacked = wanted and not before and not phrase(wanted).search(one.reply)
    return {
        "gain": after - before,
        "repaired": None if before else after,
        "broken": not after if before else None,
        "object_gained": bool(phrase(wanted).search(text)) if lacked else None,
        "perplexity_ratio": perplexity_ratio,
        "question": one.example.text,
        "unsteered": one.reply,
        "steered": text,
    }


@torch.no_grad()
def _perplexities(
    engine: Engine, prompter: Prompter, replies: Sequence[tuple[Attempt, str]]
) -> dict[tuple[Attempt, str], float]:
    """Under the unsteered model. An empty reply has none."""
    texts = {pair: prompter.encode(pair[0].example, pair[1]) for pair in set(replies) if pair[1]}
    pairs = sorted(texts, key=texts.__getitem__)
    branches = (scored(texts[p], shared_length(p[0].prompt, texts[p][:-1])) for p in pairs)
    values = (math.exp(-float(each.mean())) for each in log_likelihoods(engine, branches))
    return dict.fromkeys(replies, math.nan) | dict(zip(pairs, values, strict=True))


def _describe(
    first: list[Attempt], second: list[Attempt], options: SweepOptions, contrasted: bool
) -> list[str]:
    wrong = [sum(not is_right(one.example, one.reply) for one in half) for half in (first, second)]
    notes = [
        f"Settings are chosen on {len(first)} questions ({wrong[0]} failures), and reported on "
        f"{len(second)} others ({wrong[1]} failures). An oracle direction is picked for each "
        "question in the knowledge of its right object, so it cannot be used on new questions."
    ]
    if options.where == "object" and (lost := sum(one.said is None for one in first + second)):
        notes.append(f"{lost} replies have no object to steer at, and count as unchanged.")
    if not contrasted:
        notes.append(
            "Without both right and wrong answers to choose on, there is no difference of means, "
            "and only --features can give a vector to save."
        )
    return notes
