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
from tracetune.engine.prefix import SharedPrefix
from tracetune.model.model import Model
from tracetune.model.tokens import Tokens

type Penalty = Callable[[Engine], Float[Tensor, ""]]

_CACHED_LOGITS = 2**19
"""So many fit in the processor's cache."""


class SummedLoss(nn.Module):
    """The cross-entropy of lessons' replies. DDP and DeepSpeed wrap this module."""

    def __init__(self, model: Model, checkpointing: bool = False) -> None:
        super().__init__()
        self.network = model.network
        # Always one pass: under ZeRO-3 all processes must call the same modules in the same order.
        self.engine = Engine(
            model, rows=sys.maxsize, checkpointing=checkpointing, dtype=model.precision.fast
        )
        self.prefix: SharedPrefix | None = None

    def forward(
        self,
        lessons: Sequence[Lesson],
        weight: float,
        prefix: Tokens = (),
        last: bool = True,
        penalty: Penalty | None = None,
    ) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        """The loss times `weight`, and what to differentiate. Each call needs one backward pass.

        A `prefix` is computed in the first pass of a step, and kept until the `last`.
        """
        self.network.eval()  # dropout and routing noise would give each lesson another prefix
        branches = [scored(tokens, start) for tokens, start in lessons]
        if prefix and not self.prefix:
            self.prefix = SharedPrefix(self.engine, prefix)
        finals = self.prefix.run(branches, last) if self.prefix else self.engine.run(branches)[0]
        logits = self.engine.unembed(finals)
        labels = [token for tokens, start in lessons for token in tokens[start:]]
        loss = total = weight * _CrossEntropy.apply(logits, torch.tensor(labels).to(logits.device))
        if last and self.prefix:
            total, self.prefix = total + self.prefix.collected().to(total.device), None
        if last and penalty:
            total = total + penalty(self.engine)
        return loss.detach(), total


class _CrossEntropy(torch.autograd.Function):
    """Summed. The logits become their own gradient, where torch keeps three such arrays."""

    @staticmethod
    def forward(
        ctx: Any, logits: Float[Tensor, "row vocabulary"], targets: Int[Tensor, " row"]
    ) -> Float[Tensor, ""]:
        ctx.gradient, losses = logits.detach(), []
        size = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else 1024
        for rows, wanted in zip(
            ctx.gradient.split(size), targets[:, None].split(size), strict=True
        ):
            exact = rows.float()
            table = exact.softmax(-1)
            # The target's own probability can underflow, and the likeliest token's cannot.
            losses.append(exact.amax(1) - exact.gather(1, wanted)[:, 0] - table.amax(1).log())
            rows.copy_(table.scatter_(1, wanted, table.gather(1, wanted) - 1))
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return vars(ctx).pop("gradient").mul_(scale), None
