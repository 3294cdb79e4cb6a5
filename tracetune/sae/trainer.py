"""Training an SAE at each of some sites, from one pass of the model."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from tracetune import ranks
from tracetune.engine.branch import Site
from tracetune.engine.engine import Engine
from tracetune.engine.layout import check_site
from tracetune.model.model import Model
from tracetune.sae.activations import Batches
from tracetune.sae.dictionary import IDENTITY
from tracetune.sae.learner import Learner
from tracetune.sae.mesh import make_groups
from tracetune.sae.quality import sae_quality
from tracetune.sae.settings import SaeRecipe
from tracetune.sae.sites import hook_name, site_named
from tracetune.tuning.checkpoints import Checkpoints
from tracetune.tuning.loop import Loop


class SaeTrainer(Loop):
    """Every process must make it, and call each of its methods."""

    def __init__(
        self,
        model: Model,
        text: Sequence[str],
        sites: Sequence[Site | str],
        recipe: SaeRecipe | None = None,
        *,
        checkpoints: str | Path | None = None,
    ) -> None:
        self.model, self.recipe = model, recipe or SaeRecipe()
        self.sites = list(dict.fromkeys(site_named(s) if isinstance(s, str) else s for s in sites))
        for site in self.sites:
            check_site(model, site)
        groups = make_groups(self.recipe.shards)
        self.learners = [
            Learner(model.anatomy.width, self.recipe, model.device, groups) for _ in self.sites
        ]
        self.batches = Batches(model, text, self.sites, self.recipe)
        self.schedule, self.total_steps = self.recipe, len(self.batches)
        self.peak_rate = self.recipe.lr or 2e-4 * (2**14 / self.learners[0].latents) ** 0.5
        state = _State(self.learners)
        self.checkpoints = Checkpoints(Path(checkpoints), state) if checkpoints else None

    def quality(self) -> pd.DataFrame:
        """A row for each site, on the held-out text."""
        return pd.DataFrame(
            {
                "site": hook_name(site),
                **sae_quality(Engine(self.model), site, learner, self.batches.held_out),
                "dead_latents": learner.count_dead(),
            }
            for site, learner in zip(self.sites, self.learners, strict=True)
        )

    def save(self, folder: str | Path) -> None:
        """In sae-lens's format. Several sites get a folder each, inside this one."""
        for site, learner in zip(self.sites, self.learners, strict=True):
            if learner.copies.index:
                continue
            sae = learner.export(
                model_name=self.model.identity.name,
                hook_name=hook_name(site),
                context_size=self.recipe.context + 1,
                prepend_bos=True,
                **{IDENTITY: asdict(self.model.identity)},
            )
            if ranks.is_main():
                sae.save_model(Path(folder, hook_name(site) if len(self.sites) > 1 else ""))

    def _learn(self, step: int, rate: float) -> dict[str, float]:
        began, loss, metrics = time.perf_counter(), 0.0, dict[str, float]()
        for site, learner, rows in zip(self.sites, self.learners, self.batches[step], strict=True):
            own = learner.learn(rows, rate)
            loss += own["loss"]
            metrics |= {f"train/{hook_name(site)}/{name}": value for name, value in own.items()}
        return {
            "train/loss": self._finite(loss, "loss"),
            "train/tokens_per_second": self.recipe.batch_size / (time.perf_counter() - began),
            **metrics,
        }


class _State:
    """A file for each shard, which the first copy writes and every copy reads."""

    def __init__(self, learners: list[Learner]) -> None:
        self.modules, first = nn.ModuleList(learners), learners[0]
        self.name, self.file = f"{first.shards.size}-shard SAE", f"shard-{first.shards.index}.pt"
        self.writes = not first.copies.index

    def save(self, folder: Path) -> None:
        if self.writes:
            torch.save(self.modules.state_dict(), folder / self.file)

    def load(self, folder: Path) -> None:
        self.modules.load_state_dict(torch.load(folder / self.file, "cpu", weights_only=True))
