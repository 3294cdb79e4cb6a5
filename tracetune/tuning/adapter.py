"""Reading an adapter folder: applying it, training on from it, and merging it."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import nn
lazy from peft import (
    PeftModel,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)

from tracetune.errors import InputError
from tracetune.model.model import Identity, Model
from tracetune.model.precision import Precision
from tracetune.model.upcasting import compute_in_float32
from tracetune.stored import read_stored

RECORD = "tuning.json"


class Record(NamedTuple):
    """What `train ssft` notes beside the weights. Adapters from elsewhere have none."""

    model: Identity
    parameters: int
    whole: bool
    """After full fine-tuning the folder holds a whole model."""


def read_record(folder: Path) -> Record | None:
    if not (folder / RECORD).exists():
        if not (folder / "adapter_config.json").exists():
            raise InputError(
                f"{folder} has no adapter_config.json. Give --adapter the adapter/ folder of a run."
            )
        return None
    with read_stored(folder / RECORD, "train ssft") as saved:
        return Record(Identity(**saved["model"]), saved["parameters"], saved["method"] == "sft")


def apply_adapter(model: Model, folder: Path) -> None:
    """It is merged, which is faster, unless 16-bit weights would then round its updates away."""
    record = read_record(folder)
    model.require_same(record.model if record else None, f"The adapter {folder}")
    mergeable = _can_hold_updates(model)
    try:
        if record and record.whole:
            whole = type(model.network).from_pretrained(folder, dtype=model.precision.analysis)
            for name, weight in model.network.named_parameters():
                weight.data = whole.get_parameter(name).data.to(weight.device)
            model.tuned_parameters = record.parameters
            return
        tuned = PeftModel.from_pretrained(model.network, folder, torch_device=str(model.device))
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise InputError(
            f"Cannot load the adapter {folder}: {error}. Copy or train it again."
        ) from error
    if tuned.active_peft_config.is_prompt_learning:
        raise InputError(f"{folder} adds virtual tokens. Use an adapter that changes weights.")
    added = (p.numel() for name, p in tuned.named_parameters() if ".default" in name)
    model.tuned_parameters = record.parameters if record else sum(added)
    if mergeable:
        tuned.merge_and_unload()
    elif model.precision.analysis == torch.float32:
        compute_in_float32(model.network)


def _can_hold_updates(model: Model) -> bool:
    """Weights that are exact in bfloat16 go back to their old values when a product rounds them."""
    weight = next(model.blocks[-1].get_submodule(model.anatomy.mlp).parameters())
    fast = model.precision.fast
    exact = fast != torch.float32 and weight.equal(weight.to(fast).to(weight.dtype))
    return model.network.dtype == torch.float32 and not exact


def continue_from(tuned: nn.Module, folder: Path) -> None:
    """Load an adapter into a freshly attached one, whose selectors stay frozen."""

    def layout(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
        return {name: weight.shape for name, weight in weights.items()}

    saved = load_peft_weights(str(folder), device="cpu")
    factors = {name: p for name, p in tuned.named_parameters() if ".lora_" in name}
    selectors = {name: p.clone() for name, p in factors.items() if not p.requires_grad}
    fits = layout(saved) == layout(
        get_peft_model_state_dict(tuned, factors, save_embedding_layers=False)
    )
    if fits:
        set_peft_model_state_dict(tuned, saved)
    if not fits or not all(factors[name].equal(selector) for name, selector in selectors.items()):
        raise InputError(
            f"The adapter {folder} tunes other weights than this run does. "
            "Give the --method that it was trained with, and the mask.json in it."
        )


def export_merged(model: Model, adapter: Path, folder: Path, dtype: torch.dtype) -> float:
    """Merge into the model, in float32, and save that in `dtype`, for plain transformers to load.

    Returns the size of the rounding error, relative to the size of the update.
    """
    network, model.precision = model.network.float(), Precision(torch.float32, torch.float32)
    before = {name: weight.to(dtype, copy=True) for name, weight in network.named_parameters()}
    apply_adapter(model, adapter)
    update = lost = 0.0
    for name, weight in network.named_parameters():
        if not weight.equal(before[name].float()):
            update += float((weight - before[name]).square().sum())
            lost += float((weight - weight.to(dtype)).square().sum())
    network.to(dtype).save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return (lost / update) ** 0.5 if update else 0.0
