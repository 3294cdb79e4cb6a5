"""Texts as a tree of rows, in which each distinct prefix has one row."""

from collections.abc import Sequence
from typing import NamedTuple

from tracetune.model.tokens import shared_length


class Segment(NamedTuple):
    """Consecutive rows that attend to `context` and to themselves.

    They hold `copies` runs of equal length, which do not see one another, and which exist from
    block `depth` on. Clean rows always exist.
    """

    context: list[int]
    rows: range
    copies: int = 1
    depth: int = -1


class Tree:
    """Rows below `done` have been computed: their keys and values remain, and nothing else."""

    def __init__(self, prefix: Sequence[int] = ()) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.done = 0
        self.segments: list[Segment] = []
        self._children: dict[tuple[int, int], int] = {}
        self._trunk: list[int] | None = None
        self.add(prefix, 0)
        self.mark_done()

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.done

    @property
    def trunk(self) -> list[int]:
        """The rows that all the pending texts start with."""
        return self._trunk or []

    def add(
        self, tokens: Sequence[int], touched: int, after: Sequence[int] = (), shared: bool = True
    ) -> list[int]:
        """The rows of the text that continues the rows `after` with `tokens`.

        From position `touched` on they are pending rows, which can be read or edited. No other
        text gets rows that are not `shared`.
        """
        path, first = list(after), len(self.tokens)
        for token in tokens:
            key = (path[-1] if path else -1, token)
            row = self._children.get(key) if shared else None
            if row is None or (row < self.done and len(path) >= touched):
                row = len(self.tokens)
                if shared:
                    self._children[key] = row
                self.tokens.append(token)
                self.positions.append(len(path))
            path.append(row)
        if new := range(first, len(self.tokens)):
            self.segments.append(Segment(path[: -len(new)], new))
        trunk = path[:touched]
        if self._trunk is None:
            self._trunk = trunk
        elif trunk[: len(self._trunk)] != self._trunk:
            self._trunk = trunk[: shared_length(trunk, self._trunk)]
        return path

    def mark_done(self, variants: Sequence[int] = ()) -> None:
        """The pass has run. It may have added an edited variant of each of some rows."""
        self.tokens += [self.tokens[row] for row in variants]
        self.positions += [self.positions[row] for row in variants]
        self.done, self.segments, self._trunk = len(self.tokens), [], None
