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

from tracetune.engine.check import check_model
from tracetune.errors import InputError
from tracetune.model.device import choose_device, release_freed_memory
from tracetune.model.model import Input, Model
from tracetune.model.precision import choose_precision
from tracetune.model.upcasting import compute_in_float32, matrices_in, published_dtype
from tracetune.settings import Dtype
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
    dtype: Dtype = "auto",
    for_training: bool = False,
    inputs: Sequence[Input | None] = (),
) -> Model:
    """Load a model, with a PEFT adapter if given, and check that the engine reproduces it.

    By default it goes to this process's GPU, or else to the CPU, and its weights stay in the
    precision that they were published in. Analysis is then in float32, and training and generation
    use bfloat16 products where the device has them. Another `dtype` holds for all the work.

    A model `for_training` loads sharded if the process was launched with ZeRO-3. The `inputs`
    must fit it, which is checked before its weights load as far as that can be.
    """
    if adapter is not None:
        read_record(Path(adapter))
    config, place = load_config(name), choose_device(device)
    precision, tokenizer = choose_precision(dtype, place), load_tokenizer(name)
    if given := [each for each in inputs if each is not None]:
        skeleton = Model.of(load_skeleton(name), tokenizer)
        for each in given:
            each.require_fit(skeleton)
    # transformers shards whatever it loads while an Accelerator's ZeRO-3 config is set.
    unset_hf_deepspeed_config()
    if deepspeed := for_training and uses_deepspeed():
        make_accelerator(precision.fast).state.deepspeed_plugin.set_deepspeed_weakref()
    sharded = is_deepspeed_zero3_enabled()
    # Of the stock implementations only the eager one applies an attention soft-cap.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    disable_progress_bar()
    release_freed_memory()
    try:
        # DeepSpeed holds a model's weights in the precision of training.
        published = dtype == "auto" and not deepspeed
        with matrices_in(published_dtype(name) if published else precision.fast):
            network, loaded = AutoModelForCausalLM.from_pretrained(
                str(name),
                config=config,
                dtype=precision.fast if sharded else precision.analysis,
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
    model = Model.of(network.requires_grad_(False), tokenizer, precision)
    if precision.analysis == torch.float32:
        compute_in_float32(network)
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


def _cannot_load(name: str | Path, error: Exception) -> InputError:
    return InputError(
        f"Cannot load the model '{name}'. Give the Hub id or folder of a causal language model "
        f"with safetensors weights, and run `hf auth login` if it is gated. ({error})"
    )
