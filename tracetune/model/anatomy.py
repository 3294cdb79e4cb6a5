"""Where a model family keeps its parts, and how large they are."""

from dataclasses import dataclass

import torch
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources import build_bridge_config_from_hf
from transformers import PretrainedConfig, PreTrainedModel

from tracetune.errors import InputError


@dataclass(frozen=True)
class Anatomy:
    """Module paths and sizes. Paths from `attention` on are relative to a block."""

    family: str
    blocks: str
    final_norm: str

    attention: str
    qkv: tuple[str, ...]
    """The query, key and value projections, or the single fused one."""
    output: str
    mlp: str
    attention_norm: str | None
    """The norm between attention and the residual stream, as in Gemma-2."""
    mlp_norm: str | None
    mlp_output: str | None
    """The projection from the neurons to the stream. A mixture of experts has none."""
    convolution: str | None
    headless: frozenset[int]
    """The layers that have the convolution in place of attention, as in LFM2."""
    parallel: bool
    """Whether the MLP reads the stream from before attention, as in GPT-NeoX."""

    layers: int
    heads: int
    kv_heads: int
    head_width: int
    width: int
    context: int

    def group(self, head: int) -> int:
        """The key-value head that a query head reads."""
        return head // (self.heads // self.kv_heads)

    def mixer_at(self, layer: int) -> str:
        return self.convolution if self.convolution and layer in self.headless else self.attention

    def require_heads(self, layer: int) -> None:
        if layer in self.headless:
            raise InputError(
                f"Layer {layer} of this {self.family} model has a convolution in place of heads. "
                "Use the commands that work on the residual stream or the MLPs."
            )


def unsupported(network: PreTrainedModel, reason: str) -> InputError:
    return InputError(
        f"The model family '{network.config.model_type}' is not supported: {reason}. "
        "Use a decoder whose blocks each add attention and an MLP to the residual stream, "
        "such as Llama, Gemma-2, Qwen3 or GPT-2."
    )


def find_anatomy(network: PreTrainedModel) -> Anatomy:
    """Read the family's layout from TransformerLens's maps, without wrapping the model."""
    config = network.config
    # TransformerLens spells some class names as their first checkpoints did (PhiMoE).
    known = {name.lower(): name for name in SUPPORTED_ARCHITECTURES}
    architecture = known.get(type(network).__name__.lower())
    if architecture is None:
        raise unsupported(network, "its layout is unknown")
    sizes = build_bridge_config_from_hf(config, architecture, config.model_type, torch.float32)
    parts = SUPPORTED_ARCHITECTURES[architecture](sizes).component_mapping
    try:
        block = parts["blocks"].submodules
        attention, projections = block["attn"].name, block["attn"].submodules
        inputs = ["qkv"] if "qkv" in projections else ["q", "k", "v"]
        layers, mlp = network.get_submodule(parts["blocks"].name), block["mlp"]
        convolution = block["conv"].name if "conv" in block else None
        anatomy = Anatomy(
            family=config.model_type,
            blocks=parts["blocks"].name,
            final_norm=parts["ln_final"].name,
            attention=attention,
            qkv=tuple(f"{attention}.{projections[name].name}" for name in inputs),
            output=f"{attention}.{projections['o'].name}",
            mlp=mlp.name,
            attention_norm=block["ln1_post"].name if "ln1_post" in block else None,
            mlp_norm=block["ln2_post"].name if "ln2_post" in block else None,
            mlp_output=f"{mlp.name}.{out.name}" if (out := mlp.submodules.get("out")) else None,
            convolution=convolution,
            headless=frozenset(i for i, at in enumerate(layers) if hasattr(at, convolution or "")),
            parallel=getattr(config, "use_parallel_residual", "ln2" not in block),
            layers=sizes.n_layers,
            heads=sizes.n_heads,
            kv_heads=sizes.n_key_value_heads or sizes.n_heads,
            head_width=sizes.d_head,
            width=sizes.d_model,
            context=_context(config.get_text_config()),
        )
        for index, layer in enumerate(layers):
            heads = () if index in anatomy.headless else (*anatomy.qkv, anatomy.output)
            for path in (*heads, anatomy.mlp):
                layer.get_submodule(path)
    except (KeyError, AttributeError) as error:
        raise unsupported(network, "not every block has plain attention and an MLP") from error
    return anatomy


def _context(config: PretrainedConfig) -> int:
    # Past its original length, LongRoPE re-rotates earlier tokens, so no prefix can be shared.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings
