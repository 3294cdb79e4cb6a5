"""A steering vector: what to add to the residual stream, and where."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.engine.branch import Edit, Prompt, Site
from tracetune.errors import InputError
from tracetune.model.model import Identity, Model
from tracetune.model.tokens import Tokens
from tracetune.steering.settings import Where
from tracetune.stored import read_stored, write_stored


def _add_relative(old: Tensor, value: Tensor) -> Tensor:
    return old + old.float().norm(dim=-1, keepdim=True) * value


@dataclass(frozen=True, eq=False)
class Steering:
    """After block `layer`, add `strength` × `direction`, × the stream's norm if `relative`."""

    direction: Float[Tensor, " width"]
    layer: int
    strength: float = 1.0
    relative: bool = False
    where: Where = "object"
    model: Identity | None = None
    name: str = ""

    def require_fit(self, model: Model) -> None:
        model.require_same(self.model, "The steering vector")
        if self.direction.shape != (model.anatomy.width,):
            raise InputError("The steering vector is not as wide as this model. Use its own model.")

    def prompt(self, tokens: Tokens, question: int = 0) -> Prompt:
        """For `object` the tokens end at it. The prompt is steered from the `question` on."""
        combine = _add_relative if self.relative else torch.add
        edit = Edit(
            Site("resid_post", self.layer), self.strength * self.direction, -1, None, combine
        )
        start = {"object": len(tokens) - 1, "reply": len(tokens)}.get(self.where, question)
        ongoing = (edit,) if self.where in ("reply", "all") else ()
        return Prompt(tokens, tuple(map(edit.at, range(start, len(tokens)))), ongoing)

    def save(self, path: str | Path) -> None:
        model = asdict(self.model) if self.model else None
        write_stored(
            Path(path), {**vars(self), "model": model, "direction": self.direction.tolist()}
        )

    @classmethod
    def load(cls, path: str | Path) -> "Steering":
        """From a steering file, or from the folder of one."""
        path = Path(path, "steering.json") if Path(path).is_dir() else Path(path)
        with read_stored(path, "steer sweep") as saved:
            if saved["where"] not in get_args(Where):
                raise ValueError(f"`where` is not one of {get_args(Where)}")
            return cls(
                torch.tensor(saved["direction"], dtype=torch.float32),
                int(saved["layer"]),
                float(saved["strength"]),
                bool(saved["relative"]),
                saved["where"],
                Identity(**saved["model"]) if saved["model"] else None,
                saved["name"],
            )
