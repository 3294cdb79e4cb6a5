"""Measuring, as training goes, accuracy, drift from the base model, and the lens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.data.example import Questions
from tracetune.data.files import read_text
from tracetune.engine.branch import Branch
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.evaluation.scoring import evaluate
from tracetune.interpret.lens import Curves, lens_curves
from tracetune.interpret.rationales import gold_cases
from tracetune.model.model import Model
from tracetune.settings import MAX_NEW_TOKENS
from tracetune.tuning.trainer import Trainer

_DRIFT_LINES, _DRIFT_TOKENS = 16, 64
"""The base model's whole distribution is kept for each token, which bounds how many there are."""


class Drift:
    """The mean KL divergence, in nats a token, from the model as it was when this was made."""

    def __init__(self, model: Model, text: str | Path | None = None) -> None:
        plain = (
            read_text(Path(text))
            if text
            else files("tracetune.data").joinpath("plain.txt").read_text()
        )
        lines = sorted(filter(str.strip, plain.splitlines()), key=len, reverse=True)[:_DRIFT_LINES]
        if not lines:
            raise InputError(f"{text} is empty. Give plain text, a paragraph to a line.")
        texts = [tuple(tokens[:_DRIFT_TOKENS]) for tokens in model.tokenizer(lines)["input_ids"]]
        self.model = model
        self._branches = [Branch(tokens, read=tuple(range(len(tokens)))) for tokens in texts]
        self._base = [rows.cpu() for rows in self._log_probabilities()]

    def measure(self) -> float:
        pairs = zip(self._base, self._log_probabilities(), strict=True)
        return float(
            torch.cat([(base.exp() * (base - now.cpu())).sum(-1) for base, now in pairs]).mean()
        )

    @torch.no_grad()
    def _log_probabilities(self) -> Iterator[Float[Tensor, "token vocabulary"]]:
        for (final,) in Engine(self.model).stream(self._branches):
            yield self.model.logits(final).log_softmax(-1)


class Monitor:
    """Make it before the trainer resumes or steps, so that it sees the untuned model.

    The lens is read at the right objects of the `held_out` questions, or else of the `trained`.
    """

    def __init__(
        self,
        trainer: Trainer,
        trained: Questions,
        held_out: Questions | None = None,
        ood: Sequence[Questions] = (),
        *,
        limit: int = 32,
        drift_text: str | Path | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> None:
        self.trainer, self.model, self.max_new_tokens = trainer, trainer.model, max_new_tokens
        sets = [replace(q, examples=q.examples[:limit]) for q in (held_out or trained, *ood)]
        self.in_domain = held_out is not None
        self.tests = sets if self.in_domain else sets[1:]
        with self.model.measuring():
            self.drift = Drift(self.model, drift_text)
            self.cases = gold_cases(self.model, sets[0])
            self.before = self.latest = self._curves()

    def measure(self) -> dict[str, float]:
        with self.model.measuring():
            metrics = {"train/step": self.trainer.step, "drift/kl": self.drift.measure()}
            if self.tests:
                evaluation = evaluate(self.model, *self.tests, max_new_tokens=self.max_new_tokens)
                metrics |= evaluation.metrics(self.in_domain)
            if self.trainer.step:
                self.latest = self._curves()
        if self.latest:
            mask, mlps = self.trainer.tuning.mask, self.latest.preference("mlp").mean(0)
            tuned = mlps[list(mask.mlps)].mean() if mask and mask.mlps else mlps.max()
            final = self.latest.preference("residual")[:, -1].mean()
            metrics |= {"lens/mlp_preference": float(tuned), "lens/final_preference": float(final)}
        return metrics

    def _curves(self) -> Curves | None:
        return lens_curves(self.model, self.cases, ["object"]) if self.cases else None
