"""One hop of a trace: which heads carry a token, and which earlier tokens they read."""

from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.assistant import Assistant
from tracetune.engine.branch import Branch, Site
from tracetune.engine.engine import Engine
from tracetune.interpret.cases import Case
from tracetune.interpret.heads import head_output, top_tokens
from tracetune.interpret.lens import COMPONENTS, lens_sites, project
from tracetune.interpret.objects import WORD
from tracetune.interpret.patching import head_patches, measure_variants
from tracetune.interpret.swaps import ask_for_swap, swaps
from tracetune.interpret.trace import Hop, KeyHead, Link
from tracetune.model.tokens import Passage, Prediction, Tokens, decode
from tracetune.sae.dictionary import Dictionary
from tracetune.sae.relevance import ActiveFeature, active_features
from tracetune.settings import Effect

_SWAPS = 5
_FEATURES = 64
_SINK = 0.3
"""A token that draws this share of all heads' attention draws it whatever it says."""
_WORTH_FOLLOWING = 0.1
"""The least share of the key heads' attention that makes a link."""
_CARRIED = 0.01
"""The least lens probability at which a token counts as carrying another."""


class Goal(NamedTuple):
    """Explain why `token` was predicted, or failing that how it came to hold the `carried` one."""

    token: int
    carried: int | None = None
    layer: int | None = None
    """Read the carried token after this layer, and do not try the prediction."""


class _Study(NamedTuple):
    """A target, read just before the goal (`offset` 0) or at it, in the logits or a layer."""

    target: int
    offset: int
    layer: int | None


@dataclass(frozen=True)
class Hopper:
    engine: Engine
    passage: Passage
    subject: str
    effect: Effect
    heads: int
    links: int
    assistant: Assistant | None
    sae: Dictionary | None

    @property
    def first(self) -> int:
        """The question's first token, from which a trace's indexes count."""
        return self.passage.token_at(self.passage.question)

    @torch.no_grad()
    def hop(self, goal: Goal) -> Hop:
        model, passage, layers = (
            self.engine.model,
            self.passage,
            range(self.engine.model.anatomy.layers),
        )
        before = passage.text[passage.question : passage.offsets[goal.token - 1][1]]
        word = WORD.match(passage.text[passage.question + len(before) :].lstrip())
        said = word[0] if word else passage.piece(goal.token)
        reply, template = (
            passage.reply - passage.question,
            passage.text[passage.asked : passage.reply],
        )
        texts = list(islice(swaps(before, reply, said, self.subject, template), _SWAPS))

        # One pass reads the clean text and every swap, just before the token and at it.
        sites = [
            *lens_sites(model),
            *(Site(kind, at) for kind in ("z", "pattern") for at in layers),
            *([self.sae.site] if self.sae else []),
        ]
        clean = passage.tokens[: goal.token + 1]
        variants = [self._encode(text) + clean[-1:] for text in texts]
        own, *others = self._read([clean, *variants], sites)
        studies = self._studies(goal, own)
        found = self._first_change(studies, own, others)
        if not found and self.assistant and (text := ask_for_swap(self.assistant, before, said)):
            texts, variants = [text], [self._encode(text) + clean[-1:]]
            found = self._first_change(studies, own, self._read(variants, sites))

        study, index, rival = found or (studies[0], None, self._runner_up(own, studies[0]))
        prediction = Prediction(clean[: goal.token + study.offset], study.target, (rival,))
        here = {site: reading[study.offset] for site, reading in own.items()}
        heads: list[KeyHead] = []
        if index is not None:
            counterfactual = variants[index] if study.offset else variants[index][:-1]
            heads = self._key_heads(Case("", "hop", prediction, counterfactual), study.layer, here)
        curves = project(model, [here[site][None] for site in lens_sites(model)], prediction)
        return Hop(
            token=goal.token - self.first,
            target=decode(model.tokenizer, [study.target]),
            layer=study.layer,
            counterfactual=None if index is None else texts[index],
            rival=decode(model.tokenizer, [rival]),
            heads=heads,
            links=self._links(heads, goal.token - self.first),
            curves=dict(zip(COMPONENTS, curves.round(6).tolist(), strict=True)),
            features=self._features(here),
        )

    def _features(self, here: dict[Site, Tensor]) -> list[ActiveFeature]:
        if self.sae is None:
            return []
        codes = self.sae.encode(here[self.sae.site][None])[0]
        return active_features(self.engine.model, self.sae, codes, _FEATURES)

    def _encode(self, changed: str) -> Tokens:
        text, special = (
            self.passage.text[: self.passage.question] + changed,
            self.passage.add_special_tokens,
        )
        return tuple(self.engine.model.tokenizer(text, add_special_tokens=special)["input_ids"])

    def _read(self, texts: list[Tokens], sites: list[Site]) -> list[dict[Site, Tensor]]:
        readings = self.engine.stream([Branch(tokens, read=(-2, -1)) for tokens in texts], sites)
        return [dict(zip(sites, reading, strict=True)) for reading in readings]

    def _probabilities(
        self, readings: list[dict[Site, Tensor]], study: _Study
    ) -> Float[Tensor, "text vocabulary"]:
        site = self.engine.final if study.layer is None else Site("resid_post", study.layer)
        return self.engine.model.logits(
            torch.stack([r[site][study.offset] for r in readings])
        ).softmax(-1)

    def _runner_up(self, own: dict[Site, Tensor], study: _Study) -> int:
        tops = self._probabilities([own], study)[0].topk(2).indices.tolist()
        return next(token for token in tops if token != study.target)

    def _studies(self, goal: Goal, own: dict[Site, Tensor]) -> list[_Study]:
        """The token's own prediction, and then the carried token where the lens shows it best."""
        model, predicted = self.engine.model, _Study(self.passage.tokens[goal.token], 0, None)
        if goal.carried is None:
            return [predicted]
        if goal.layer is not None:
            return [_Study(goal.carried, 1, goal.layer)]
        streams = [
            own[Site("resid_post", at)][1].to(model.device) for at in range(model.anatomy.layers)
        ]
        best, layer = model.logits(torch.stack(streams)).softmax(-1)[:, goal.carried].max(0)
        return [predicted, _Study(goal.carried, 1, int(layer))] if best >= _CARRIED else [predicted]

    def _first_change(
        self, studies: list[_Study], own: dict[Site, Tensor], others: list[dict[Site, Tensor]]
    ) -> tuple[_Study, int, int] | None:
        """The first study and swap in which the target loses, and the token that then leads."""
        for study in studies:
            clean, *swapped = self._probabilities([own, *others], study)
            for index, probabilities in enumerate(swapped):
                halved = probabilities[study.target] < clean[study.target] / 2
                overtaken = clean.argmax() == study.target != probabilities.argmax()
                # Where the target is the model's choice, nothing less than another choice will do.
                if overtaken or (halved and (study.offset or clean.argmax() != study.target)):
                    tops = probabilities.topk(2).indices.tolist()
                    return study, index, next(token for token in tops if token != study.target)
        return None

    def _key_heads(self, case: Case, layer: int | None, here: dict[Site, Tensor]) -> list[KeyHead]:
        model = self.engine.model
        patches = partial(head_patches, model, layer)
        (values,) = measure_variants(
            self.engine, [case], patches, "topk" if layer is None else "prob", self.effect, layer
        )
        scores = values[0] - values[1:]
        order = [
            at for at in np.argsort(-scores, kind="stable")[: self.heads].tolist() if scores[at] > 0
        ]
        if not order:
            return []
        places = [divmod(at, model.anatomy.heads) for at in order]
        outputs = [head_output(model, at, head, here[Site("z", at)]) for at, head in places]
        decoded = top_tokens(model, torch.stack([output.to(model.device) for output in outputs]))
        patterns = self._without_sinks(here, len(case.object.tokens)).round(4)
        return [
            KeyHead(at, head, score, patterns[at, head].tolist(), tokens)
            for (at, head), score, tokens in zip(
                places, scores[order].tolist(), decoded, strict=True
            )
        ]

    def _without_sinks(
        self, here: dict[Site, Tensor], length: int
    ) -> Float[np.ndarray, "layer head token"]:
        stacked = [
            reading[:, :length].cpu() for site, reading in here.items() if site.kind == "pattern"
        ]
        patterns = torch.stack(stacked).double().numpy()
        special = self.engine.model.tokenizer.all_special_ids
        sinks = (patterns.mean((0, 1)) > _SINK) | np.isin(self.passage.tokens[:length], special)
        sinks[0] = True
        return np.where(sinks, 0, patterns)[..., self.first :]

    def _links(self, heads: list[KeyHead], token: int) -> list[Link]:
        """The earlier tokens with the most attention, each head counting as much as its effect."""
        weights = sum(
            (head.score * np.array(head.attention[:token]) for head in heads), np.zeros(1)
        )
        shares = weights / (weights.sum() or 1)
        top = np.argsort(-shares, kind="stable")[: self.links].tolist()
        return [
            Link(at, round(float(shares[at]), 4)) for at in top if shares[at] >= _WORTH_FOLLOWING
        ]
