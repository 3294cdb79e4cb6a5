"""The training loss, off one shared few-shot prefix."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tracetune.data.prompts import Lesson
from tracetune.engine.engine import Engine
from tracetune.engine.likelihood import scored
from tracetune.model.model import Model

Penalty = Callable[[Engine], Float[Tensor, ""]]


class SummedLoss(nn.Module):
    """The cross-entropy of lessons' replies. DDP and DeepSpeed wrap this module."""

    def __init__(self, model: Model, checkpointing: bool = False, autocast: bool = False) -> None:
        super().__init__()
        self.network, self.model, self.autocast = model.network, model, autocast
        # Always one pass: under ZeRO-3 all processes must call the same modules in the same order.
        self.engine = Engine(model, rows=sys.maxsize, checkpointing=checkpointing)

    def forward(
        self, lessons: Sequence[Lesson], penalty: Penalty | None = None
    ) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        """The sum, and any penalty: the wrappers expect one call for each backward pass."""
        self.network.eval()  # dropout and routing noise would give each lesson another prefix
        branches = [scored(tokens, start) for tokens, start in lessons]
        labels = [token for tokens, start in lessons for token in tokens[start:]]
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.autocast):
            logits = self.model.logits(*self.engine.run(branches))
            extra = penalty(self.engine) if penalty else logits.new_zeros(())
        targets = torch.tensor(labels, device=logits.device)
        return _CrossEntropy.apply(logits, targets), extra


class _CrossEntropy(torch.autograd.Function):
    """Summed. The logits become their own gradient, where torch keeps three such arrays."""

    @staticmethod
    def forward(
        ctx: Any, logits: Float[Tensor, "row vocabulary"], targets: Int[Tensor, " row"]
    ) -> Float[Tensor, ""]:
        rows = torch.arange(len(targets), device=targets.device)
        shifted = logits.detach().sub_(logits.amax(-1, keepdim=True))
        chosen = shifted[rows, targets]
        totals = shifted.exp_().sum(-1, keepdim=True)
        ctx.gradient = shifted.div_(totals)
        ctx.gradient[rows, targets] -= 1
        return (totals[:, 0].log() - chosen).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return vars(ctx).pop("gradient").mul_(scale), None
