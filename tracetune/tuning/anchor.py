"""A penalty on drift, measured on text that the model wrote before it was tuned."""

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.engine.branch import Branch
from tracetune.engine.decoding import generate, sampled
from tracetune.engine.engine import Engine
from tracetune.model.model import Model
from tracetune.settings import Recipe

_TEXTS, _TOKENS, _EACH_STEP = 128, 32, 4


class Anchor:
    """It keeps the last residual streams, not the logits, so the unembedding must stay frozen."""

    @torch.no_grad()
    def __init__(self, model: Model, recipe: Recipe) -> None:
        engine, self.weight = Engine(model, dtype=model.precision.fast), recipe.drift_penalty
        start, choose = tuple(model.tokenizer("The").input_ids), sampled(model.device, recipe.seed)
        replies = sorted(generate(engine, [start] * _TEXTS, _TOKENS, choose=choose))
        read = tuple(range(-_TOKENS, 0))
        self.branches = [Branch(start + reply, read=read) for _, reply in replies]
        self.finals = [final for (final,) in engine.stream(self.branches)]

    def penalty(self, engine: Engine, step: int) -> Float[Tensor, ""]:
        """The weighted KL divergence from the untuned model, on this step's share of the texts."""
        first = step * _EACH_STEP % _TEXTS
        own, model = slice(first, first + _EACH_STEP), engine.model
        now = model.logits(*engine.run(self.branches[own])).log_softmax(-1)
        with torch.no_grad():
            before = model.logits(torch.cat(self.finals[own])).log_softmax(-1)
        drift = torch.nn.functional.kl_div(now, before, reduction="batchmean", log_target=True)
        return self.weight * drift
