"""One SAE in training: its scale, its optimizer, and which of its latents are dead."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from torch import Tensor, nn

from tracetune.errors import InputError
from tracetune.sae.mesh import Group
from tracetune.sae.settings import SaeRecipe
from tracetune.sae.topk import TopK


class Learner(nn.Module):
    scale: Tensor
    """Gives the centred activations a variance of 1 in each dimension, on average."""
    idle: Tensor
    """The tokens since each latent last fired."""

    def __init__(
        self,
        width: int,
        recipe: SaeRecipe,
        device: torch.device | str = "cpu",
        groups: tuple[Group, Group] | None = None,
    ) -> None:
        super().__init__()
        self.recipe, (self.shards, self.copies) = recipe, groups or (Group(), Group())
        self.latents = recipe.latents or 16 * width
        if self.latents % self.shards.size or recipe.k > self.latents:
            raise InputError("Make --latents a multiple of --shards, and no smaller than --k.")
        self.sae = TopK(width, self.latents, recipe.k, recipe.seed, self.shards)
        self.register_buffer("scale", torch.zeros(()))
        self.register_buffer("idle", torch.zeros(len(self.sae.decoder), dtype=torch.long))
        self.to(device)
        self.optimizer = torch.optim.Adam(self.sae.parameters(), fused=True)

    @property
    def dead(self) -> Bool[Tensor, " latent"]:
        return self.idle >= self.recipe.dead_after

    def count_dead(self) -> int:
        """Over all the shards."""
        return int(self.shards.sum(self.dead.sum()))

    def forward(self, activations: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        """The reconstruction of raw activations."""
        rows = activations.to(self.scale) * self.scale
        return (self.sae(rows) / self.scale).to(activations.device)

    def learn(self, share: Float[Tensor, "row width"], rate: float) -> dict[str, float]:
        """A step on this process's share of a batch."""
        rows = self.shards.cat(share.to(self.scale))
        mean = self._mean(rows.mean(0))
        variance = self._mean((rows - mean).square().mean())
        if not self.scale:
            self.scale.copy_(variance.rsqrt())
            self.sae.bias.copy_(mean * self.scale)
        losses, fired = self.sae.backward(rows * self.scale, self.dead, self.recipe.aux_weight)
        for weight in self.sae.parameters():
            self._mean(weight.grad)
        self.sae.project_gradient()
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.sae.normalise()

        self.idle.add_(len(rows) * self.copies.size).masked_fill_(
            self.copies.sum(fired.int()) > 0, 0
        )
        error, aux = self._mean(losses).tolist()
        return {
            "loss": error + aux,
            "aux_loss": aux,
            "explained_variance": 1 - error / float(variance * self.scale**2 * rows.shape[1]),
            "dead_latents": self.count_dead(),
        }

    def export(self, **metadata: Any) -> TopKSAE:
        """For raw activations. Top-K commutes with scaling, so only the biases change."""
        own = {
            "W_enc": self.shards.cat(self.sae.encoder.data).cpu().T.contiguous(),
            "b_enc": self.shards.cat(self.sae.encoder_bias / self.scale).cpu(),
            "W_dec": self.shards.cat(self.sae.decoder.data).cpu(),
            "b_dec": (self.sae.bias / self.scale).cpu(),
        }
        sizes = {"d_in": len(self.sae.bias), "d_sae": self.latents, "k": self.recipe.k}
        sae = TopKSAE(TopKSAEConfig(**sizes, device="meta", metadata=SAEMetadata(**metadata)))
        sae.load_state_dict(own, assign=True)
        return sae.to("cpu")

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def _mean(self, values: Any) -> Tensor:
        return self.copies.sum(values).div_(self.copies.size) if self.copies.size > 1 else values
