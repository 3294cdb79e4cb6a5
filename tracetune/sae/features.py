"""The features that are active at a key position, and what each one stands for."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tracetune import ranks
from tracetune.assistant import Assistant, json_object
from tracetune.engine.branch import Branch
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.interpret.cases import Cases
from tracetune.model.model import Model
from tracetune.model.tokens import decode
from tracetune.sae.activations import read_sites
from tracetune.sae.corpus import read_lines, sequences
from tracetune.sae.dictionary import Dictionary
from tracetune.sae.relevance import active_features, relevance

_EXAMPLES, _BEFORE, _AFTER = 3, 10, 3
_CONTEXT, _TEXTS_AT_ONCE = 64, 16

_REQUEST = """A feature inside a language model is most active on the tokens in «» below.

{texts}

It makes these tokens likelier: {promotes}

Say in a few words what it stands for, and score from 0 to 10 how relevant that is to: {concept}
Reply with JSON only, as {{"explanation": "...", "relevance": 0}}."""


def read_features(
    model: Model,
    sae: Dictionary,
    cases: Cases,
    position: str = "object",
    *,
    top: int = 64,
    concept: str | None = None,
    text: Sequence[str] = (),
    tokens: int = 20_000,
    assistant: Assistant | None = None,
) -> pd.DataFrame:
    """The features with the highest mean activation, those most relevant to the concept first.

    Without a `concept`, it is each case's own prediction, weighted by the feature's activation.
    Top-activating examples are found in so many `tokens` of the `text` files, or else in the cases.
    """
    cases.require_fit(model)
    predictions = [found for case in cases.cases if (found := case.at(position))]
    if not predictions:
        raise InputError(f"No example has the position '{position}'. Choose another --position.")
    engine = Engine(model)
    with torch.no_grad():
        (rows,) = engine.run((Branch(p.tokens) for p in predictions), [sae.site])
    mean = torch.stack([codes.sum(0) for codes in _encoded(sae, rows)]).sum(0) / len(rows)
    table = pd.DataFrame(map(asdict, active_features(model, sae, mean, top)))
    if table.empty:
        raise InputError(f"No feature is active at the {position}. Check that the SAE is trained.")
    features = table.feature.tolist()
    values = torch.cat([codes[:, features].cpu() for codes in _encoded(sae, rows)]).T

    table["promotes"] = table.promotes.map(" | ".join)
    table["share_of_cases"] = (values > 0).float().mean(1).tolist()
    if concept:
        words = model.tokenizer([f" {word}" for word in concept.split()], add_special_tokens=False)
        firsts = [
            next(t for t in ids if decode(model.tokenizer, [t]).strip()) for ids in words.input_ids
        ]
        scores = relevance(model, sae, features, firsts).amax(1)
    else:
        each = relevance(model, sae, features, [p.target for p in predictions])
        scores = (each * values).sum(1) / values.sum(1)
    table["relevance"] = scores.tolist()
    lines = read_lines(text) if text else (case.text for case in cases.cases)
    texts = sequences(model, lines, _CONTEXT, rest=True)
    table["texts"] = _top_texts(engine, sae, features, islice(texts, max(1, tokens // _CONTEXT)))
    order = ["relevance"]
    if assistant:
        said = sorted({decode(model.tokenizer, [p.target]).strip() for p in predictions})
        about = concept or ", ".join(said[:20])
        table[["explanation (model-labelled)", "score (model-labelled)"]] = ranks.spread(
            lambda share: [_explain(assistant, about, *pair) for pair in share],
            list(zip(table.texts, table.promotes, strict=True)),
        )
        order.insert(0, "score (model-labelled)")
    first = ["feature", "relevance", "activation", "share_of_cases"]
    table = table[[*first, *table.columns.drop(first)]]
    return table.sort_values(order, ascending=False, ignore_index=True)


def _encoded(sae: Dictionary, rows: Tensor) -> Iterator[Float[Tensor, "row latent"]]:
    return map(sae.encode, rows.split(max(1, 2**24 // len(sae))))


def _top_texts(
    engine: Engine, sae: Dictionary, features: list[int], texts: Iterator[np.ndarray]
) -> list[str]:
    best: list[dict[str, float]] = [{} for _ in features]
    while batch := list(islice(texts, _TEXTS_AT_ONCE)):
        (rows,) = read_sites(engine, batch, [sae.site])
        values = torch.cat([codes[:, features].cpu() for codes in _encoded(sae, rows)])
        for text, own in zip(batch, values.split([len(t) - 1 for t in batch]), strict=True):
            peaks, places = (part.tolist() for part in own.max(0))
            for index, (kept, peak, place) in enumerate(zip(best, peaks, places, strict=True)):
                if peak > (min(kept.values()) if len(kept) == _EXAMPLES else 0):
                    kept[_snippet(engine.model, text[1:].tolist(), place)] = peak
                    best[index] = dict(sorted(kept.items(), key=lambda i: -i[1])[:_EXAMPLES])
    return ["\n".join(kept) for kept in best]


def _snippet(model: Model, tokens: Sequence[int], at: int) -> str:
    parts = tokens[max(0, at - _BEFORE) : at], tokens[at : at + 1], tokens[at + 1 :][:_AFTER]
    return "{}«{}»{}".format(*(decode(model.tokenizer, part) for part in parts)).replace("\n", " ")


def _explain(assistant: Assistant, concept: str, texts: str, promotes: str) -> tuple[str, float]:
    def parse(reply: str) -> tuple[str, float] | None:
        verdict = json_object(reply)
        explanation, score = verdict.get("explanation"), verdict.get("relevance")
        valid = isinstance(explanation, str) and isinstance(score, int | float) and 0 <= score <= 10
        return (verdict["explanation"], float(verdict["relevance"])) if valid else None

    request = _REQUEST.format(texts=texts, promotes=promotes, concept=concept)
    answer = assistant.ask([{"role": "user", "content": request}], parse, attempts=2, max_tokens=80)
    return answer or ("", float("nan"))
