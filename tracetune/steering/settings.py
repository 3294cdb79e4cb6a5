"""Settings of a steering sweep."""

from dataclasses import dataclass
from typing import Annotated, Literal

from tracetune.settings import POSITIVE, Seeded

Where = Literal["object", "prompt", "reply", "all"]


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Seeded):
    """What a steering sweep tries."""

    layers: tuple[int, ...] = ()
    """The blocks after which to steer. By default the mask's, or else the SAE's."""
    strengths: tuple[float, ...] = ()
    """The multiples of a unit direction to add. By default 1 to 10, or if relative 0.1 to 1."""
    relative: bool = False
    """Take the strengths as multiples of the residual stream's norm."""
    where: Where = "object"
    """Steer at the object position, the question, the generated tokens, or `all` of these."""
    features: tuple[int, ...] = ()
    """The features to try. By default, those that most tell right answers from wrong ones."""
    top: Annotated[int, POSITIVE] = 1
    """How many features to pick in that way, and how many for each question's right object."""
