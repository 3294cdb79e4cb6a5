"""A penalty on drift, measured on text that the model wrote before it was tuned."""

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.engine.branch import Branch
from tracetune.engine.decoding import generate, sampled
from tracetune.engine.engine import Engine
from tracetune.model.model import Model

_TEXTS, _TOKENS, _EACH_STEP = 128, 32, 4


class Anchor:
    """It keeps the last residual streams, not the logits, so the unembedding must stay frozen."""

    @torch.no_grad()
    def __init__(self, model: Model, seed: int) -> None:
        engine, start = Engine(model), tuple(model.tokenizer("The").input_ids)
        choose = sampled(model.device, seed)
        replies = sorted(generate(engine, [start] * _TEXTS, _TOKENS, choose=choose))
        read = tuple(range(-_TOKENS, 0))
        self.branches = [Branch(start + reply, read=read) for _, reply in replies]
        self.finals = [final for (final,) in engine.stream(self.branches)]

    def divergence(self, engine: Engine, step: int) -> Float[Tensor, ""]:
        """From the untuned model, in nats a token, on this step's share of the texts."""
        first = step * _EACH_STEP % _TEXTS
        own, model = slice(first, first + _EACH_STEP), engine.model
        now = model.logits(*engine.run(self.branches[own])).log_softmax(-1)
        with torch.no_grad():
            before = model.logits(torch.cat(self.finals[own])).log_softmax(-1)
        return torch.nn.functional.kl_div(now, before, reduction="batchmean", log_target=True)
