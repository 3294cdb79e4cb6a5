"""The directions to steer along: SAE features, and the controls. All have unit length."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from tracetune.data.answers import is_right
from tracetune.data.example import Example
from tracetune.data.prompts import Prompter
from tracetune.engine.branch import Branch, Site
from tracetune.engine.engine import Engine
from tracetune.interpret.objects import find_object
from tracetune.interpret.rationales import choice_after
from tracetune.model.model import Model
from tracetune.sae.dictionary import Dictionary
from tracetune.sae.relevance import best_features
from tracetune.steering.replies import Attempt
from tracetune.steering.settings import SweepOptions

RANDOM = "random"


@dataclass(frozen=True)
class Directions:
    fixed: dict[str, dict[int, Float[Tensor, " width"]]]
    """By name and layer: the same for every question."""
    oracle: dict[str, dict[Example, Float[Tensor, " width"]]]
    """By name and question: chosen in the knowledge of its right object."""

    def get(self, name: str, layer: int, example: Example) -> Tensor | None:
        return self.fixed[name][layer] if name in self.fixed else self.oracle[name].get(example)


def right_object(example: Example) -> str:
    """The example's own, or else the one in its rationale, or else the right option."""
    gold = find_object(example, example.rationale, example.answer)
    option = example.choices[example.options.index(example.answer)] if example.choices else ""
    return example.object or (gold.text if gold else option)


@torch.no_grad()
def find_directions(
    engine: Engine,
    prompter: Prompter,
    sae: Dictionary,
    layers: Sequence[int],
    choose_on: Sequence[Attempt],
    everything: Sequence[Attempt],
    options: SweepOptions,
) -> Directions:
    """The fixed ones come from the choosing split alone."""
    model, features, means = engine.model, list(options.features), {}
    placed = [one for one in choose_on if one.said is not None]
    right = torch.tensor([is_right(one.example, one.reply) for one in placed])
    if right.any() and not right.all():
        sites = [sae.site, *(Site("resid_post", layer) for layer in layers)]
        own, *streams = engine.run((Branch(one.prompt + (one.said or ())) for one in placed), sites)
        codes = torch.cat([sae.encode(rows).cpu() for rows in own.split(64)])
        gaps = [
            x[right].mean(0) - x[~right].mean(0)
            for x in (codes, *(s.float().cpu() for s in streams))
        ]
        features = features or gaps[0].topk(min(options.top, len(sae))).indices.tolist()
        means = {
            "difference of means": dict(zip(layers, normalize(torch.stack(gaps[1:])), strict=True))
        }

    noise = torch.randn(model.anatomy.width, generator=torch.Generator().manual_seed(options.seed))
    same = {f"feature {at}": sae.directions([at])[0].cpu() for at in features}
    same[RANDOM] = normalize(noise, dim=0)
    fixed = {name: dict.fromkeys(layers, vector) for name, vector in same.items()} | means
    return Directions(fixed, _oracles(engine, prompter, sae, everything, options.top))


def _oracles(
    engine: Engine, prompter: Prompter, sae: Dictionary, attempts: Sequence[Attempt], count: int
) -> dict[str, dict[Example, Tensor]]:
    known = {
        one: choice[0]
        for one in attempts
        if (word := right_object(one.example))
        and (choice := choice_after(prompter, one.example, one.before, word, ()))
    }
    if not known:
        return {}
    model, right = engine.model, [prediction.target for prediction in known.values()]
    said = [int(row.argmax()) for row in engine.next_logits(p.tokens for p in known.values())]
    ranked = zip(*best_features(model, sae, right, said, count), strict=True)
    vectors = {
        f"feature #{rank} for the object (oracle)": sae.directions(list(features))
        for rank, features in enumerate(ranked, 1)
    }
    vectors["object's unembedding (oracle)"] = _unembeddings(model, right)
    examples = [one.example for one in known]
    return {name: dict(zip(examples, rows.cpu(), strict=True)) for name, rows in vectors.items()}


def _unembeddings(model: Model, tokens: list[int]) -> Float[Tensor, "token width"]:
    """With the final norm's gains folded in, and less the vocabulary's mean."""
    table = model.network.get_output_embeddings().weight
    norm = model.network.get_submodule(model.anatomy.final_norm)
    # Each dimension's gain, from the norm's answer to a vector of signs and to its opposite.
    signs = 1 - 2 * (torch.arange(table.shape[1], device=table.device) % 2).to(
        model.precision.analysis
    )
    gains = (norm(signs) - norm(-signs)).to(table.device) * signs / 2
    return normalize((table[tokens].float() - table.mean(0, dtype=torch.float32)) * gains)
