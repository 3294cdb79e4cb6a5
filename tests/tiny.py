"""Tiny models of every tested family. Their weights are large, so that mistakes show."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tracetune.data.prompts import Lesson
from tracetune.interpret.cases import Case, Cases
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction

VOCABULARY = 400
SIZES = {
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
FAMILIES = {
    "llama": {**GROUPED, "head_dim": 16},
    "gemma2": {
        **GROUPED,
        "head_dim": 16,
        "sliding_window": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 9,
    },
    "qwen3": {**GROUPED, "head_dim": 16},
    "mistral": {**GROUPED, "sliding_window": 6},
    "phi3": GROUPED,
    "phimoe": {
        **GROUPED,
        "num_local_experts": 4,
        "attention_bias": True,
        "lm_head_bias": True,
        "input_jitter_noise": 0.1,
        "sliding_window": 9,
    },
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
}
RESIDUAL_FAMILIES = {
    "qwen3_moe": {
        **GROUPED,
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8},
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TEXT = (
    "Q: What is the capital of France? Does it have a river? A: The capital of France is Paris. "
    "So the answer is yes. So the answer is no. So the answer is (A). The main language of Peru "
    "is Spanish, and the money used there is the sol. January February March April May June July "
    "August September October November December Answer Choices which of these would be"
)


@cache
def _vocabulary(kind):
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in [10, *range(33, 127)]]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<turn>", "<end>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str()


def tokenizer(kind="bytes", chat=False):
    """Byte-level or SentencePiece-style. It adds BOS, and pads with its end token."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary(kind)),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def network(family="llama", seed=0, **changes):
    own = (FAMILIES | RESIDUAL_FAMILIES).get(family, GROUPED)
    config = AutoConfig.for_model(family, **{**SIZES, **own, **changes})
    made = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    random = torch.Generator().manual_seed(seed)
    for name, weight in made.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        is_scale = weight.ndim == 1 and not name.endswith("bias")
        weight.data = 1 + 0.3 * noise if is_scale else 0.2 * noise
    return made.eval().requires_grad_(False)


def model(family="llama", seed=0, chat=False, **changes):
    return Model.of(network(family, seed, **changes), tokenizer(chat=chat))


def save(folder, family="llama", seed=0, chat=False, stored=torch.float32, **changes):
    network(family, seed, **changes).to(stored).save_pretrained(folder)
    tokenizer(chat=chat).save_pretrained(folder)
    return str(folder)


def texts(*lengths, prefix=0, seed=0):
    """Random texts of the given lengths, each after the same prefix."""
    random = torch.Generator().manual_seed(seed)

    def draw(count):
        return tuple(torch.randint(4, VOCABULARY, (count,), generator=random).tolist())

    shared = draw(prefix)
    return [shared + draw(length) for length in lengths]


def cases(model, count=2, prefix=9):
    """Random cases, whose counterfactuals differ from their prompts in length."""
    drawn = texts(*[3, 5, 7, 2] * count, prefix=prefix)
    made = [
        Case("", "pair", Prediction(drawn[2 * i], 20 + i, (40 + i, 60)), drawn[2 * i + 1])
        for i in range(count)
    ]
    return Cases(made, model.identity, {"data": "random"})


def lessons(*replies, prefix=10):
    """Random lessons with a three-token question, and replies of the given lengths."""
    return [Lesson(text, prefix + 3) for text in texts(*(3 + n for n in replies), prefix=prefix)]


def sae(folder, model, site="blocks.1.hook_mlp_out", **about):
    """A random Top-K SAE, saved by sae-lens itself."""
    from sae_lens import TopKSAE, TopKSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(0)
    scaling = about.pop("normalize_activations", "none")
    metadata = SAEMetadata(**{"model_name": model.identity.name, "hook_name": site, **about})
    sizes = {"d_in": model.anatomy.width, "d_sae": 96, "k": 8}
    TopKSAE(TopKSAEConfig(**sizes, normalize_activations=scaling, metadata=metadata)).save_model(
        folder
    )
    return folder
