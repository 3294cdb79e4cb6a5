"""A mask: the heads and MLPs to tune."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tracetune.errors import InputError
from tracetune.model.anatomy import Anatomy
from tracetune.model.model import Identity, Model
from tracetune.stored import read_stored, write_stored

type Head = tuple[int, int]


def name_heads(heads: Sequence[Head]) -> str:
    return ", ".join(f"{layer}.{head}" for layer, head in heads)


@dataclass(frozen=True)
class Mask:
    heads: tuple[Head, ...]
    """(layer, head), the most important first."""
    mlps: tuple[int, ...]
    model: Identity | None = None
    about: dict[str, Any] = field(default_factory=dict, compare=False)
    """Where it came from, and how well founded it is."""

    def __str__(self) -> str:
        mlps = ", ".join(map(str, self.mlps))
        return f"heads {name_heads(self.heads) or 'none'} and MLP {mlps or 'none'}"

    def require_fit(self, model: Model) -> None:
        model.require_same(self.model, "The mask")
        self.check(model.anatomy)

    def check(self, anatomy: Anatomy) -> None:
        for layer in (*(layer for layer, _ in self.heads), *self.mlps):
            if not 0 <= layer < anatomy.layers:
                raise InputError(
                    f"The mask names layer {layer}, and the model has layers 0 to "
                    f"{anatomy.layers - 1}. Use a mask made for this model."
                )
        for layer, head in self.heads:
            anatomy.require_heads(layer)
            if not 0 <= head < anatomy.heads:
                raise InputError(
                    f"The mask names head {layer}.{head}, and a layer has heads 0 to "
                    f"{anatomy.heads - 1}. Use a mask made for this model."
                )

    def groups(self, anatomy: Anatomy) -> set[Head]:
        """The (layer, key-value head) that the mask's heads read."""
        return {(layer, anatomy.group(head)) for layer, head in self.heads}

    def bystanders(self, anatomy: Anatomy) -> list[Head]:
        """Heads outside the mask that share keys and values with one inside it."""
        groups = self.groups(anatomy)
        return [
            (layer, head)
            for layer in range(anatomy.layers)
            for head in range(anatomy.heads)
            if (layer, anatomy.group(head)) in groups and (layer, head) not in self.heads
        ]

    def save(self, path: str | Path) -> None:
        model = asdict(self.model) if self.model else None
        write_stored(
            Path(path), {"heads": self.heads, "mlps": self.mlps, "model": model, **self.about}
        )

    @classmethod
    def load(cls, path: str | Path) -> "Mask":
        """From a mask file, or from the folder of one."""
        path = Path(path, "mask.json") if Path(path).is_dir() else Path(path)
        with read_stored(path, "analyze mask") as saved:
            heads = tuple(dict.fromkeys((layer, head) for layer, head in saved.pop("heads")))
            mlps = tuple(dict.fromkeys(saved.pop("mlps")))
            if any(type(number) is not int for part in (*heads, mlps) for number in part):
                raise InputError(f"{path} has a layer or head that is not a whole number. Mend it.")
            # A mask written by hand may name its model in a word, which cannot be checked.
            model = Identity(**saved.pop("model")) if isinstance(saved.get("model"), dict) else None
            return cls(heads, mlps, model, {k: v for k, v in saved.items() if k != "format"})
