"""Loading a causal language model by Hub id or folder."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations.deepspeed import (
    is_deepspeed_zero3_enabled,
    unset_hf_deepspeed_config,
)
from transformers.utils.logging import disable_progress_bar

from tracetune import ranks
from tracetune.engine.check import check_model
from tracetune.errors import InputError
from tracetune.model.model import Input, Model
from tracetune.settings import Precision
from tracetune.tuning.adapter import apply_adapter, read_record
from tracetune.tuning.backends import make_accelerator, uses_deepspeed


def load_config(name: str | Path) -> PretrainedConfig:
    try:
        return AutoConfig.from_pretrained(str(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _cannot_load(name, error) from error


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(str(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _cannot_load(name, error) from error


def load_model(
    name: str | Path,
    adapter: str | Path | None = None,
    *,
    device: str = "auto",
    dtype: Precision = "auto",
    for_training: bool = False,
    inputs: Sequence[Input | None] = (),
) -> Model:
    """Load a model, with a PEFT adapter if given, and check that the engine reproduces it.

    By default it goes to this process's GPU in bfloat16, or else to the CPU in float32. A
    model `for_training` loads sharded if the process was launched with ZeRO-3. The `inputs`
    must fit it, which is checked before its weights load as far as that can be.
    """
    if adapter is not None:
        read_record(Path(adapter))
    config, place = load_config(name), choose_device(device)
    precision, tokenizer = choose_dtype(dtype, place), load_tokenizer(name)
    if given := [each for each in inputs if each is not None]:
        skeleton = Model.of(load_skeleton(name), tokenizer)
        for each in given:
            each.require_fit(skeleton)
    # transformers shards whatever it loads while an Accelerator's ZeRO-3 config is set.
    unset_hf_deepspeed_config()
    if for_training and uses_deepspeed():
        make_accelerator(precision).state.deepspeed_plugin.set_deepspeed_weakref()
    sharded = is_deepspeed_zero3_enabled()
    # Of the stock implementations only the eager one applies an attention soft-cap.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    disable_progress_bar()
    try:
        network, loaded = AutoModelForCausalLM.from_pretrained(
            str(name),
            config=config,
            dtype=precision,
            device_map=None if sharded else "auto" if device == "spread" else place,
            attn_implementation="eager" if capped else None,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, SafetensorError, ValueError) as error:
        raise _cannot_load(name, error) from error
    if loaded["missing_keys"]:
        raise InputError(
            f"The checkpoint '{name}' lacks weights such as {min(loaded['missing_keys'])}, which "
            "would be left random. Name a complete causal language model."
        )
    model = Model.of(network.requires_grad_(False), tokenizer)
    for each in given:
        each.require_fit(model)
    if not sharded:
        check_model(model)
    if adapter is not None:
        apply_adapter(model, Path(adapter))
    return model


def load_skeleton(name: str | Path) -> PreTrainedModel:
    """The model's modules and shapes, without its weights."""
    config = load_config(name)
    unset_hf_deepspeed_config()
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise _cannot_load(name, error) from error


def choose_device(device: str) -> torch.device:
    if device == "spread" and ranks.count() > 1:
        raise InputError("--device spread is for one process. Run it without `accelerate launch`.")
    place = ranks.state().device if device in ("auto", "spread") else device
    try:
        return torch.empty(0, device=place).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device '{device}' here. Use --device auto.") from error


def choose_dtype(dtype: Precision, device: torch.device) -> torch.dtype:
    if dtype != "auto":
        return getattr(torch, dtype)
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


def _cannot_load(name: str | Path, error: Exception) -> InputError:
    return InputError(
        f"Cannot load the model '{name}'. Give the Hub id or folder of a causal language model "
        f"with safetensors weights, and run `hf auth login` if it is gated. ({error})"
    )
