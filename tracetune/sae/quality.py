"""How well an SAE stands in for its site, on text that it was not trained on."""

from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor

from tracetune.engine.branch import Edit, Site
from tracetune.engine.engine import Engine
from tracetune.engine.likelihood import log_likelihoods, scored
from tracetune.sae.activations import Texts, read_sites


@torch.no_grad()
def sae_quality(
    engine: Engine, site: Site, reconstruct: Callable[[Tensor], Tensor], texts: Texts
) -> dict[str, float]:
    """The loss recovered is 1 if splicing it in costs nothing, and 0 if as much as zeroing does."""
    (rows,) = read_sites(engine, texts, [site])
    rebuilt = reconstruct(rows.float())
    unexplained = (rebuilt - rows).square().mean() / rows.float().var(0, correction=0).mean()

    def loss(values: Tensor | None) -> float:
        own = [()] * len(texts) if values is None else values.unflatten(0, (len(texts), -1))[:, :-1]
        branches = (
            scored(tuple(text.tolist()), 2, (Edit(site, v, at) for at, v in enumerate(vectors, 1)))
            for text, vectors in zip(texts, own, strict=True)
        )
        return -fmean(float(each.mean()) for each in log_likelihoods(engine, branches))

    clean, spliced, zeroed = loss(None), loss(rebuilt), loss(torch.zeros_like(rebuilt))
    return {
        "explained_variance": 1 - float(unexplained),
        "loss_recovered": (zeroed - spliced) / (zeroed - clean) if zeroed > clean else float("nan"),
        "clean_loss": clean,
        "spliced_loss": spliced,
        "zeroed_loss": zeroed,
    }
