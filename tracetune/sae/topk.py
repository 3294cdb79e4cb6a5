"""A Top-K SAE's losses and gradients, with one dense product and no batch × latents matrix."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from tracetune.model.linear import linear
from tracetune.sae.mesh import Group

_SCORES = {"cpu": 7 * 2**20}
"""How many pre-activations to hold at once. Other devices hold 2**28."""
_RUN = 32
"""The largest of many scores lie in the runs of this length that have the largest maxima."""


class Codes(NamedTuple):
    """Each row's chosen latents. Those that are not `on` have the value zero."""

    latents: Int[Tensor, "row k"]
    values: Float[Tensor, "row k"]
    on: Bool[Tensor, "row k"]


class TopK(nn.Module):
    """This process's share of the latents. All of `shards` call each method on the same rows."""

    def __init__(
        self, width: int, latents: int, k: int, seed: int = 0, shards: Group | None = None
    ) -> None:
        super().__init__()
        self.k, self.shards = k, shards or Group()
        draw, own = torch.Generator().manual_seed(seed), latents // self.shards.size
        for _ in range(self.shards.index + 1):  # so that the draws do not depend on the sharding
            directions = torch.rand(own, width, generator=draw).sub_(0.5)
        self.decoder = nn.Parameter(nn.functional.normalize(directions), requires_grad=False)
        # At half the length, k random latents rebuild about as much of a vector as they can.
        self.encoder = nn.Parameter(self.decoder / 2, requires_grad=False)
        self.encoder_bias = nn.Parameter(torch.zeros(own), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(width), requires_grad=False)

    def forward(self, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        return self._decode(self._encode(rows - self.bias, None, 0)[0]) + self.bias

    def backward(
        self, rows: Float[Tensor, "row width"], dead: Bool[Tensor, " latent"], aux_weight: float
    ) -> tuple[Float[Tensor, " 2"], Bool[Tensor, " latent"]]:
        """Set the gradients. Return the main and auxiliary losses, and which latents fired.

        In the auxiliary loss the top dead latents rebuild the error, as in Gao et al. (2024).
        """
        count = int(self.shards.sum(dead.sum())) if aux_weight else 0
        wanted, centred = rows.shape[1] // 2, rows - self.bias
        main, aux = self._encode(centred, dead.nonzero()[:, 0], min(wanted, count))
        error = self._decode(main) - centred
        terms = [(main, error, 1.0)]
        if aux:
            terms.append((aux, self._decode(aux) + error, aux_weight * min(count / wanted, 1)))

        losses = rows.new_zeros(2)
        for number, (_, residual, weight) in enumerate(terms):
            losses[number] = weight * residual.square().sum() / len(rows)
        upstreams = [residual * (2 * weight / len(rows)) for _, residual, weight in terms]
        self._set_gradients([codes for codes, *_ in terms], upstreams, centred)
        through_encoder = self.shards.sum(cast(Tensor, self.encoder_bias.grad) @ self.encoder)
        self.bias.grad = 2 * error.mean(0) - through_encoder
        fired = torch.zeros_like(dead).index_fill_(0, main.latents[main.on], True)
        return losses, fired

    def project_gradient(self) -> None:
        """Drop the part that would only change the decoder rows' lengths."""
        if (gradient := self.decoder.grad) is not None:
            along = torch.bmm(gradient[:, None], self.decoder[..., None])[:, 0]
            gradient.addcmul_(along, self.decoder, value=-1)

    def normalise(self) -> None:
        self.decoder.div_(self.decoder.norm(dim=1, keepdim=True))

    def _encode(
        self, centred: Tensor, dead: Tensor | None, k_aux: int
    ) -> tuple[Codes, Codes | None]:
        budget = _SCORES.get(centred.device.type, 2**28)
        chunks = centred.split(max(1, budget // len(self.encoder)))
        tops = [_largest(linear(c, self.encoder, self.encoder_bias), self.k) for c in chunks]
        dead_tops = []
        if dead is not None and k_aux:
            own = self.encoder[dead], self.encoder_bias[dead]
            for chunk in centred.split(max(1, budget // max(1, len(dead)))):
                values, places = _largest(linear(chunk, *own), k_aux)
                dead_tops.append((values, dead[places]))
        main = self._overall(tops, self.k)
        main = Codes(main.latents, main.values.relu(), main.values > 0)
        return main, self._overall(dead_tops, k_aux) if dead_tops else None

    def _overall(self, tops: list[tuple[Tensor, Tensor]], k: int) -> Codes:
        """Of this shard's best latents, keep on those that are among the best of all shards."""
        values, index = map(torch.cat, zip(*tops, strict=True))
        missing = (0, k - values.shape[1])
        values = nn.functional.pad(values, missing, value=-torch.inf)
        everyone = self.shards.cat(values, 1)
        won = torch.zeros_like(everyone, dtype=torch.bool)
        on = won.scatter_(1, everyone.topk(k, sorted=False).indices, True).split(k, 1)
        own = on[self.shards.index]
        return Codes(nn.functional.pad(index, missing), values.where(own, 0), own)

    def _decode(self, codes: Codes) -> Float[Tensor, "row width"]:
        own = nn.functional.embedding_bag(
            codes.latents, self.decoder, mode="sum", per_sample_weights=codes.values
        )
        return self.shards.sum(own)

    def _slopes(self, codes: Codes, upstream: Tensor) -> Float[Tensor, "row k"]:
        """The loss's gradient in the codes' values."""
        with torch.enable_grad():
            values = codes.values.detach().requires_grad_()
            decoded = nn.functional.embedding_bag(
                codes.latents, self.decoder, mode="sum", per_sample_weights=values
            )
        return torch.autograd.grad(decoded, values, upstream)[0].mul_(codes.on)

    def _set_gradients(self, terms: list[Codes], upstreams: list[Tensor], centred: Tensor) -> None:
        """`upstreams` has the loss's gradient in what each term's codes decode to."""

        def joined(parts: Iterable[Tensor]) -> Tensor:
            return torch.cat([part.flatten() for part in parts])

        # Sorted by latent, each latent's gradient is one weighted sum of rows.
        used, order = joined(codes.latents for codes in terms).int().sort(stable=True)
        numbers = torch.arange(len(terms) * len(centred)).to(used.device).view(len(terms), -1, 1)
        rows = joined(n.expand_as(c.latents) for n, c in zip(numbers, terms, strict=True))[order]
        values = joined(codes.values for codes in terms)[order]
        slopes = joined(map(self._slopes, terms, upstreams, strict=True))[order]
        starts = torch.searchsorted(used, torch.arange(len(self.decoder) + 1).to(used))
        # The CPU is slow to allocate a whole gradient afresh, so it takes some latents at a time.
        size = max(1, _SCORES.get(used.device.type, 2**34) // (4 * centred.shape[1]))
        for weight, table, index, scales in (
            (self.decoder, torch.cat(upstreams), rows, values),
            (self.encoder, centred, rows % len(centred), slopes),
            (self.encoder_bias, centred.new_ones(1, 1), torch.zeros_like(rows), slopes),
        ):
            weight.grad = torch.empty_like(weight) if weight.grad is None else weight.grad
            for first in range(0, len(weight), size):
                offsets, part = starts[first : first + size + 1], weight.grad[first : first + size]
                own = slice(*offsets[[0, -1]].tolist())
                sums = nn.functional.embedding_bag(
                    index[own],
                    table,
                    offsets[:-1] - own.start,
                    mode="sum",
                    per_sample_weights=scales[own],
                )
                part.copy_(sums.view_as(part))


def _largest(scores: Float[Tensor, "row score"], k: int) -> tuple[Tensor, Tensor]:
    """`topk`, or all the scores where there are fewer. Most are read once, and never sorted."""
    if scores.shape[1] % _RUN or scores.shape[1] < 4 * k * _RUN:
        values, places = scores.topk(min(k, scores.shape[1]), sorted=False)
        return values, places
    runs = scores.unflatten(1, (-1, _RUN))
    best = runs.amax(-1).topk(k, sorted=False).indices
    finalists = runs.gather(1, best[..., None].expand(-1, -1, _RUN)).flatten(1)
    values, places = finalists.topk(k, sorted=False)
    return values, best.gather(1, places // _RUN) * _RUN + places % _RUN
