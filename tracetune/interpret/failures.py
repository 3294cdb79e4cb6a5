"""Why a model's wrong answers are wrong, and where the right object lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch

import tracetune as tt
from tracetune import ranks
from tracetune.assistant import Assistant
from tracetune.data.answers import parse_answer, reasoning
from tracetune.data.example import Example, Questions
from tracetune.data.prompts import Prompter
from tracetune.evaluation.scoring import evaluate
from tracetune.interpret.diagnosis import Diagnosis, by_assistant, by_gold_facts
from tracetune.interpret.lens import Curves, read_lens
from tracetune.interpret.rationales import choice_after
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction
from tracetune.progress import track
from tracetune.report.notebook import Pictured
from tracetune.settings import MAX_NEW_TOKENS

_TOP = 5
_COLUMNS = ["question", "answer", "prediction", "reply", "error", "labelled_by", "wrong", "right"]


@dataclass(frozen=True)
class Failures(Pictured):
    questions: int
    table: pd.DataFrame
    """A row for each wrong answer."""
    curves: Curves | None
    """Of the reference errors: the right object as `true`, and the one that was said as `false`."""

    def counts(self) -> pd.DataFrame:
        return self.table.value_counts(["error", "labelled_by"]).reset_index()

    def metrics(self) -> dict[str, float]:
        metrics = {
            f"failures/{error}": int(n) for error, n in self.table.error.value_counts().items()
        }
        ranked = self.table.in_top_5.dropna()
        return metrics | ({"failures/right_in_top_5": float(ranked.mean())} if len(ranked) else {})

    def describe(self) -> str:
        text = f"{len(self.table)} of {self.questions} answers are wrong."
        if len(ranked := self.table.in_top_5.dropna()):
            text += f" In {int(ranked.sum())} of {len(ranked)} reference errors"
            text += " the right object was in the top 5."
        return text

    def figure(self) -> go.Figure:
        return tt.figures.counts(self.counts())


def explain_failures(
    model: Model,
    questions: Questions,
    assistant: Assistant | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> Failures:
    """Gold facts label what they can, and any assistant is asked about the rest."""
    records = evaluate(model, questions, max_new_tokens=max_new_tokens).records
    wrong = [pair for pair in zip(questions.examples, records, strict=True) if not pair[1].correct]

    def diagnose(share: Sequence[tuple[Example, str]]) -> list[Diagnosis]:
        return [_diagnose(assistant, *pair) for pair in track(share, "Diagnosing", len(share))]

    diagnoses = ranks.spread(diagnose, [(example, record.reply) for example, record in wrong])
    prompter, rows, contests = Prompter(model, questions.shots), [], {}
    for index, ((example, record), found) in enumerate(zip(wrong, diagnoses, strict=True)):
        rows.append([record.question, record.answer, record.prediction, record.reply, *found[:4]])
        said = record.reply[: found.start]
        choice = found.wrong and choice_after(prompter, example, said, found.right, [found.wrong])
        if choice and choice[0].rivals:
            contests[index] = choice[0]

    outcomes = ranks.spread(lambda share: _contests(model, share), list(contests.values()))
    places = pd.DataFrame(
        [outcome for outcome, _ in outcomes], list(contests), ["rank", "in_top_5", "lost_at_layer"]
    )
    table = pd.DataFrame(rows, columns=_COLUMNS).join(places.convert_dtypes())
    curves = (
        Curves({"wrong_object": np.stack([curve for _, curve in outcomes])}) if outcomes else None
    )
    return Failures(len(records), table, curves)


def _diagnose(assistant: Assistant | None, example: Example, reply: str) -> Diagnosis:
    answer = parse_answer(example, reply)
    if answer is None or not (rationale := reasoning(reply, answer)):
        return Diagnosis()
    found = by_gold_facts(example, rationale)
    return (
        found or (by_assistant(assistant, example, rationale) if assistant else None) or Diagnosis()
    )


@torch.no_grad()
def _contests(model: Model, contests: Sequence[Prediction]) -> list[tuple[list[Any], np.ndarray]]:
    """The right object's final rank, and the layer after the last one at which it was leading.

    Leading is being in the lens's top five and ahead of the wrong object.
    """
    outcomes = []
    for contest, (residuals, curve) in zip(contests, read_lens(model, contests), strict=True):
        logits = model.logits(torch.cat([residual.to(model.device) for residual in residuals]))
        right = logits[:, contest.target]
        places = (logits > right[:, None]).sum(-1) + 1
        leading = ((places <= _TOP) & (right > logits[:, contest.rivals[0]]))[:-1].nonzero()
        lost_at = int(leading[-1]) + 1 if len(leading) else None
        outcomes.append(([int(places[-1]), bool(places[-1] <= _TOP), lost_at], curve))
    return outcomes
