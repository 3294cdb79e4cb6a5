"""The training loss, off one shared few-shot prefix."""

import sys
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tracetune.data.prompts import Lesson
from tracetune.engine.branch import Branch
from tracetune.engine.engine import Engine
from tracetune.model.model import Model


class SummedLoss(nn.Module):
    """The cross-entropy of lessons' replies. DDP and DeepSpeed wrap this module."""

    def __init__(self, model: Model, checkpointing: bool = False, autocast: bool = False) -> None:
        super().__init__()
        self.network, self.model, self.autocast = model.network, model, autocast
        # Always one pass: under ZeRO-3 all processes must call the same modules in the same order.
        self.engine = Engine(model, rows=sys.maxsize, checkpointing=checkpointing)

    def forward(self, lessons: Sequence[Lesson]) -> Float[Tensor, ""]:
        branches = [
            Branch(tokens, read=tuple(range(start - 1, len(tokens) - 1)))
            for tokens, start in lessons
        ]
        labels = [token for tokens, start in lessons for token in tokens[start:]]
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.autocast):
            logits = self.model.logits(*self.engine.run(branches))
        targets = torch.tensor(labels, device=logits.device)
        return nn.functional.cross_entropy(logits, targets, reduction="sum")
