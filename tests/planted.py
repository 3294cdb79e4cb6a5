"""A two-layer GPT-2 whose only working heads each copy the token at one position to another."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import tracetune as tt
from tracetune.interpret.swaps import NAMES, NOUNS

WORDS = ["the", "red", "Mary", "sea", "says", "so", "and", *NAMES, *NOUNS]
SLOTS = 32
"""The stream holds a token, a position and a prediction one-hot, in so many dimensions each."""


def model(copies):
    """`copies` maps (layer, head) to (to position, from position). Other heads attend to 0."""
    width, eye = 4 * SLOTS, torch.eye(SLOTS)
    token, position, predicted = (slice(part * SLOTS, (part + 1) * SLOTS) for part in range(3))
    sizes = {"vocab_size": SLOTS, "n_positions": SLOTS, "n_embd": width, "n_layer": 2, "n_head": 4}
    config = GPT2Config(**sizes, tie_word_embeddings=False, bos_token_id=0, eos_token_id=0)
    network = GPT2LMHeadModel(config).requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.fill_("ln_" in name and "weight" in name)
    network.transformer.wte.weight[:, token] = eye
    network.transformer.wpe.weight[:, position] = eye
    network.lm_head.weight[:, predicted] = eye
    for layer, block in enumerate(network.transformer.h):
        for head in range(4):
            query, key, value = (
                part[:, head * SLOTS : (head + 1) * SLOTS]
                for part in block.attn.c_attn.weight.split(width, 1)
            )
            block.attn.c_attn.bias[head * SLOTS] = 10
            key[position] = eye
            if (layer, head) in copies:
                to, source = copies[layer, head]
                query[SLOTS + to, source] = 6
                value[token] = eye
                value[0, 0] = 0  # position 0 is a sink, and adds nothing
                output = block.attn.c_proj.weight[head * SLOTS : (head + 1) * SLOTS]
                output[:, predicted] = eye / 4

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "and"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tt.Model.of(network, PreTrainedTokenizerFast(tokenizer_object=words))
