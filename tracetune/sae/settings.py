"""Settings for training an SAE, and for naming one."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.settings import INCIDENTAL, PATH, POSITIVE, ModelSettings, Schedule


@dataclass(frozen=True, kw_only=True)
class SaeRecipe(Schedule):
    """How to train an SAE."""

    latents: Annotated[int | None, POSITIVE] = None
    """How many features it has. By default, 16 for each dimension."""
    k: Annotated[int, POSITIVE] = 32
    """How many are active at a token."""
    tokens: Annotated[int, POSITIVE] = 1_000_000
    """How many tokens to run the model on, rounded up to whole batches."""
    passes: Annotated[int, POSITIVE] = 1
    """How often to train on each token's activation, which costs far less than making it."""
    batch_size: Annotated[int, POSITIVE] = 2048
    """Tokens in each step, over all processes."""
    context: Annotated[int, POSITIVE] = 64
    """Tokens in each sequence, after its BOS."""
    buffer: Annotated[int, POSITIVE] = 64
    """How many batches of activations are held and shuffled together."""
    held_out: Annotated[int, POSITIVE] = 32
    """How many sequences to set aside to measure on."""
    lr: Annotated[float | None, POSITIVE] = None
    """Adam's learning rate. By default 2e-4 at 16,384 latents, falling with their square root."""
    aux_weight: float = 1 / 32
    """The weight of the loss that revives dead latents."""
    dead_after: Annotated[int, POSITIVE] = 200_000
    """A latent is dead if it has not fired for so many tokens."""
    shards: Annotated[int, POSITIVE] = 1
    """How many processes split the latents. Further groups of as many split the batch."""
    checkpoint_every: Annotated[int, INCIDENTAL] = 500
    """Steps between checkpoints. At 0 there is one only on SIGTERM."""


@dataclass(frozen=True, kw_only=True)
class SaeSettings(ModelSettings):
    sae: Annotated[str, PATH]
    """An SAE's folder, or a published one as sae-lens's RELEASE:ID."""
    sae_any_model: bool = False
    """Use it although it names another model, such as the base of this one."""

    def read_sae(self) -> "tt.Dictionary":
        return tt.read_sae(self.sae, self.device, self.sae_any_model)
