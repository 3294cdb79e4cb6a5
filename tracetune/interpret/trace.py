"""A trace: the hops from a token of a reply back to the question."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from tracetune.report.notebook import framed
from tracetune.sae.relevance import ActiveFeature
from tracetune.stored import write_stored


@dataclass(frozen=True)
class KeyHead:
    layer: int
    head: int
    score: float
    attention: list[float]
    """On each token of the trace. The rest of it falls on sinks and worked examples."""
    decoded: list[str]
    """The tokens that its output promotes most."""


@dataclass(frozen=True)
class Link:
    token: int
    weight: float
    """Its share of the key heads' attention, leaving out what was set aside."""


@dataclass(frozen=True)
class Hop:
    token: int
    target: str
    """The token itself, or in a hop read at a `layer`, the later token whose trace led here."""
    layer: int | None
    counterfactual: str | None
    """None if none was found, which ends the trace at this token."""
    rival: str
    heads: list[KeyHead]
    links: list[Link]
    curves: dict[str, list[list[float]]]
    """For each component and layer, the lens probability of the target and of the rival."""
    features: list[ActiveFeature]
    """Of the SAE, if there is one, where the hop is read."""


@dataclass(frozen=True)
class Trace:
    tokens: list[str]
    """The text of each token, from the question on. All indexes count these."""
    kinds: list[str]
    reply: int
    """The first token of the reply."""
    hops: list[Hop]

    def edges(self) -> list[tuple[int, int]]:
        return [(hop.token, link.token) for hop in self.hops for link in hop.links]

    @property
    def reaches_question(self) -> bool:
        return any(token < self.reply for _, token in self.edges())

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "token": self.tokens[hop.token].strip(),
                "kind": self.kinds[hop.token],
                "read at": "logits" if hop.layer is None else f"layer {hop.layer}",
                "heads": " ".join(f"{head.layer}.{head.head}" for head in hop.heads),
                "leads to": " | ".join(self.tokens[link.token].strip() for link in hop.links),
            }
            for hop in self.hops
        )

    def _repr_html_(self) -> str:
        return framed({"trace": asdict(self)})


def count_hops(traces: Sequence[Trace]) -> pd.DataFrame:
    """How many traces have a hop from one kind of position to another."""
    counts = Counter(
        kinds
        for trace in traces
        for kinds in sorted(
            {(trace.kinds[start], trace.kinds[end]) for start, end in trace.edges()}
        )
    )
    rows = [(*kinds, count, count / len(traces)) for kinds, count in counts.most_common()]
    return pd.DataFrame(rows, columns=["from", "to", "traces", "share"])


def save_traces(traces: Sequence[Trace], folder: Path) -> None:
    write_stored(folder / "trace.json", {"traces": [asdict(trace) for trace in traces]})
