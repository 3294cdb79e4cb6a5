"""What callers ask of the engine: branches, their edits, and the sites to read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from tracetune.model.tokens import Tokens

SiteKind = Literal["resid_pre", "pattern", "z", "attn_out", "mlp_in", "mlp_out", "resid_post"]
SITE_KINDS = tuple(kind for kind in get_args(SiteKind) if kind != "pattern")
"""Those that hold a vector for each token, and can be edited."""
Frozen = Literal["nothing", "heads", "heads and mlps"]


class Site(NamedTuple):
    """A place in a block.

    `z` holds the heads' outputs side by side, before the output projection. `attn_out` and
    `mlp_out` are what is added to the residual stream, after any norm of their own.
    `mlp_in` is what the MLP is given, after its norm.
    `pattern` is each head's attention over the text, padded with zeros, and is only for reading.
    """

    kind: SiteKind
    layer: int

    @classmethod
    def after(cls, blocks: int) -> "Site":
        """The residual stream once so many blocks have run."""
        return cls("resid_post", blocks - 1) if blocks else cls("resid_pre", 0)

    @property
    def depth(self) -> int:
        """How many blocks run in full before this site."""
        return self.layer + (self.kind == "resid_post")

    @property
    def blocks_needed(self) -> int:
        return self.layer + (self.kind != "resid_pre")


class Source(NamedTuple):
    """The activation that an unedited text has at the edit's site."""

    tokens: Tokens
    position: int = -1


def replace(old: Tensor, value: Tensor) -> Tensor:
    return value


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """Set the activation at a site and position to `combine(activation, value)`.

    A `value` of None is zero. `head` narrows an edit of `z` to one head. Edits that have the same
    `combine` function are applied together, so it receives a row for each.
    """

    site: Site
    value: Tensor | Source | None = None
    position: int = -1
    head: int | None = None
    combine: Callable[[Tensor, Tensor], Tensor] = replace

    def at(self, position: int) -> "Edit":
        return Edit(self.site, self.value, position, self.head, self.combine)


@dataclass(frozen=True, slots=True, eq=False)
class Branch:
    """A whole text, its edits, and the positions to read. Negative positions count from the end."""

    tokens: Tokens
    edits: tuple[Edit, ...] = ()
    read: tuple[int, ...] = (-1,)


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """A text to continue, its edits, and the `ongoing` edits to make at each generated token."""

    tokens: Tokens
    edits: tuple[Edit, ...] = ()
    ongoing: tuple[Edit, ...] = ()

    def continued(self, reply: Sequence[int]) -> Branch:
        """The whole text with all of its edits, read at its last token."""
        length = len(self.tokens)
        edits = [edit.at(edit.position % length) for edit in self.edits]
        edits += [edit.at(length + at) for at in range(len(reply)) for edit in self.ongoing]
        return Branch((*self.tokens, *reply), tuple(edits))
