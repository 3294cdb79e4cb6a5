"""A sae-lens SAE, attached to its site in a model."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor

from tracetune.engine.branch import Edit, Site
from tracetune.engine.layout import check_site
from tracetune.errors import InputError
from tracetune.model.loading import choose_device
from tracetune.model.model import Identity, Model
from tracetune.sae.sites import site_named

if TYPE_CHECKING:
    from sae_lens import SAE

IDENTITY = "tracetune_model"
"""The key of the metadata under which `train sae` notes the model."""


@dataclass(frozen=True, eq=False)
class Dictionary:
    """It takes and gives the model's raw activations, whatever the SAE was trained on."""

    sae: "SAE"
    site: Site
    name: str = "The SAE"
    any_model: bool = False

    def __len__(self) -> int:
        return self.sae.cfg.d_sae

    @torch.no_grad()
    def encode(self, activations: Float[Tensor, "row width"]) -> Float[Tensor, "row latent"]:
        rows = activations.to(self.sae.W_dec)
        return self.sae.encode(rows - self._level(rows))

    @torch.no_grad()
    def reconstruct(self, activations: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        rows = activations.to(self.sae.W_dec)
        return (self.sae.decode(self.encode(rows)) + self._level(rows)).to(activations.device)

    def directions(self, features: Tensor | list[int] | slice) -> Float[Tensor, "feature width"]:
        """Decoder rows, at unit length."""
        return torch.nn.functional.normalize(self.sae.W_dec.detach()[features], dim=-1)

    def edit(self, feature: int, value: float = 0.0, position: int = -1) -> Edit:
        """Set a feature, and keep the rest of the activation, the SAE's error included."""
        self.require(feature)
        return Edit(self.site, torch.tensor([feature, value]).double(), position, None, self._set)

    def require_fit(self, model: Model) -> None:
        about = self.sae.cfg.metadata
        check_site(model, self.site)
        if self.sae.cfg.d_in != model.anatomy.width:
            raise InputError(
                f"{self.name} reads {self.sae.cfg.d_in} dimensions, and {model.identity.name} has "
                f"{model.anatomy.width}. Use the model that it was trained on."
            )
        same = (
            model.identity.may_be(Identity(**about[IDENTITY]))
            if about[IDENTITY]
            else _short(str(about.model_name)) == _short(model.identity.name)
        )
        if not same and not self.any_model:
            raise InputError(
                f"{self.name} was trained on another model, {about.model_name}, and this is "
                f"{model.identity.name}. If this is a copy or a tuning of it, pass --sae_any_model."
            )

    def require(self, feature: int) -> None:
        if not 0 <= feature < len(self):
            raise InputError(f"There is no feature {feature}. Give one from 0 to {len(self) - 1}.")

    def link(self, feature: int) -> str:
        """Its page on Neuronpedia, if the SAE is there."""
        name = self.sae.cfg.metadata.neuronpedia_id
        return f"https://neuronpedia.org/{name}/{feature}" if name else ""

    @torch.no_grad()
    def _set(self, old: Tensor, settings: Float[Tensor, "row 2"]) -> Tensor:
        before = self.sae.decode(self.encode(old))
        codes = self.encode(old)  # again, since a normalising SAE decodes each encoding once
        features, values = settings.to(codes.device).T
        codes[torch.arange(len(codes)), features.long()] = values.to(codes)
        return old + (self.sae.decode(codes) - before).to(old)

    def _level(self, rows: Tensor) -> Tensor | float:
        options = self.sae.cfg.metadata.model_from_pretrained_kwargs or {}
        return rows.mean(-1, keepdim=True) if options.get("center_writing_weights") else 0.0


def load_sae(name: str | Path, model: Model, any_model: bool = False) -> Dictionary:
    """From a folder, or as `RELEASE:ID` from those that sae-lens lists.

    One that names another model is refused, unless `any_model`.
    """
    sae = read_sae(name, str(model.device), any_model)
    sae.require_fit(model)
    return sae


def read_sae(name: str | Path, device: str = "auto", any_model: bool = False) -> Dictionary:
    """`load_sae`, for a model that is yet to load."""
    sae = _read(str(name), str(choose_device(device)))
    about = sae.cfg.metadata
    if about.hook_name_out or about.hook_head_index is not None:
        raise InputError(f"{name} is a transcoder or is for one head. Give an SAE of a whole site.")
    if sae.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
        raise InputError(
            f"{name} expects rescaled activations, and does not say by how much. "
            "Fold the scale into its weights with sae-lens, and save it again."
        )
    return Dictionary(sae, site_named(str(about.hook_name)), str(name), any_model)


def _read(name: str, device: str) -> "SAE":
    from sae_lens import SAE

    folder = next((f for f in (Path(name), Path(name, "sae")) if (f / "cfg.json").exists()), None)
    release, _, sae_id = name.partition(":")
    if folder is None and (Path(name).exists() or not sae_id):
        inside = ", ".join(str(path.parent) for path in sorted(Path(name).glob("*/cfg.json")))
        raise InputError(
            f"{name} has no cfg.json. Give --sae {inside or 'the sae/ folder of a run'}, "
            "or a sae-lens RELEASE:ID."
        )
    try:
        with warnings.catch_warnings():
            # Its advice on how to load the model is about centring, which `Dictionary` does.
            warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained")
            if folder:
                return SAE.load_from_disk(folder, device, "float32")
            return SAE.from_pretrained(release, sae_id, device)
    except (KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise InputError(
            f"Cannot load the SAE {name}: {error}. Check its name, or copy or train it again."
        ) from error


def _short(name: str) -> str:
    """sae-lens calls openai-community/gpt2 `gpt2-small`, and leaves most owners out."""
    return re.sub(r"-small$|-hf$|-v0\.1$", "", Path(name).name.lower())
