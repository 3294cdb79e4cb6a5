"""Cases from a user's pairs of prompts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tracetune import ranks
from tracetune.data.example import Pair
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.interpret.cases import Case, Cases, digest
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction, Tokens, branch_point, decode, shared_length


def pair_cases(model: Model, pairs: Sequence[Pair], name: str = "pairs") -> Cases:
    """Every pair is kept, whether or not its counterfactual changes the prediction."""
    cases = ranks.spread(partial(_cases, model), pairs)
    return Cases(cases, model.identity, {"data": name})


@torch.no_grad()
def _cases(model: Model, pairs: Sequence[Pair]) -> list[Case]:
    # The model is asked only for what a pair leaves open.
    engine = Engine(model)
    open_prompts = [_encode(model, pair.prompt) for pair in pairs if _target_is_open(pair)]
    prompt_logits = engine.next_logits(open_prompts)
    cases = [
        _case(model, pair, next(prompt_logits) if _target_is_open(pair) else None) for pair in pairs
    ]
    without_foil = [index for index, case in enumerate(cases) if not case.object.rivals]
    counterfactuals = [cases[index].counterfactual for index in without_foil]
    for index, logits in zip(without_foil, engine.next_logits(counterfactuals), strict=True):
        predicted = cases[index].object
        foil = next(token for token in logits.topk(2).indices.tolist() if token != predicted.target)
        cases[index] = replace(cases[index], object=replace(predicted, rivals=(foil,)))
    return cases


def _encode(model: Model, text: str) -> Tokens:
    return tuple(model.tokenizer(text)["input_ids"])


def _runs_on(pair: Pair, word: str) -> bool:
    """Whether a word follows the prompt with no space, as when a spreadsheet has trimmed it."""
    return word[:1].isalnum() and not pair.prompt[-1].isspace()


def _target_is_open(pair: Pair) -> bool:
    return not pair.target or _runs_on(pair, pair.target) or _runs_on(pair, pair.foil)


def _case(model: Model, pair: Pair, logits: Tensor | None) -> Case:
    prompt = _encode(model, pair.prompt)

    def continued(word: str) -> Tokens:
        if logits is None or not _runs_on(pair, word):
            return _encode(model, pair.prompt + word)

        def likelihood(gap: str) -> float:
            together = _encode(model, pair.prompt + gap + word)
            if together[:-1][: len(prompt)] == prompt:
                return float(logits[together[len(prompt)]])
            return float(logits[model.tokenizer(gap + word, add_special_tokens=False).input_ids[0]])

        return _encode(model, pair.prompt + max((" ", ""), key=likelihood) + word)

    if logits is not None and not pair.target:
        target = (*prompt, int(logits.argmax()))
    else:
        target = continued(pair.target)
    start = shared_length(prompt, target)
    foils = [continued(pair.foil)] if pair.foil else []
    if pair.target:
        predicted = branch_point(model.tokenizer, start, target, foils)
    else:
        rivals = {foil[start] for foil in foils if len(foil) > start} - {target[-1]}
        predicted = Prediction(prompt, target[-1], tuple(rivals))
    if predicted is None or (pair.target and foils and not predicted.rivals):
        raise InputError(
            f"After {pair.prompt[-40:]!r}, no token tells the target {pair.target!r} from the foil "
            f"{pair.foil!r}. Give a target that is not blank, and a foil that differs from it."
        )
    # An end of the prompt that joins the target's token, as a space does, leaves both prompts.
    joined = decode(model.tokenizer, prompt)[len(decode(model.tokenizer, prompt[:start])) :]
    if joined.strip() and not pair.counterfactual.endswith(joined):
        raise InputError(
            f"The target {pair.target!r} joins the prompt's ending {joined!r} in one token. "
            "Move that ending into the target."
        )
    counterfactual = _encode(model, pair.counterfactual.removesuffix(joined))
    return Case(
        pair.prompt,
        "pair",
        predicted,
        counterfactual + predicted.tokens[start:],
        key=digest(pair.prompt),
    )
