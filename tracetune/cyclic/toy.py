"""A tiny model to teach the tasks from scratch, since no small pretrained one can do them."""

import re
from collections.abc import Sequence

import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tracetune.cyclic.problems import pose, written
from tracetune.cyclic.settings import CycleOptions
from tracetune.cyclic.tasks import Task, in_words
from tracetune.data.prompts import Lesson
from tracetune.evaluation.intervals import proportion
from tracetune.model.model import Model


def toy_model(tasks: Sequence[Task], layers: int, width: int, options: CycleOptions) -> Model:
    """A Llama with random weights, and a token for each value and for each stretch between two."""
    names = {*(item for task in tasks for item in task.items), *map(in_words, range(1, 100))}
    spelt = sorted((name for name in names if not name.isdigit()), key=lambda n: (-len(n), n))
    values = rf"(?<![:\d])\d+(?![\d-])| ?\b(?:{'|'.join(map(re.escape, spelt))})\b|(?<=A:) "
    words, pieces = Tokenizer(models.BPE()), pre_tokenizers.Split(Regex(values), "isolated")
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words.pre_tokenizer, words.decoder = (
        pre_tokenizers.Sequence([pieces, in_bytes]),
        decoders.ByteLevel(),
    )
    texts = [
        f"Q: {task.ask(x, offset, options.offsets == 'words')[0]}\nA: {task.answer(x + offset)}"
        for task in tasks
        for x, offset in task.pairs()
    ]
    learner = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=in_bytes.alphabet(), show_progress=False
    )
    words.train_from_iterator(texts, learner)
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        initializer_range=width**-0.5,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(options.seed)
    return Model.of(LlamaForCausalLM(config).requires_grad_(False), tokenizer)


def toy_lessons(
    model: Model, tasks: Sequence[Task], hold_out: float, options: CycleOptions
) -> list[Lesson]:
    """Small tasks are repeated, so that each has about as many lessons."""
    lessons, largest = [], max(len(task.pairs()) for task in tasks)
    for task in tasks:
        pairs = task.split(hold_out)[0]
        repeats = round(largest / len(task.pairs()))
        for pair, (passage, _, gap) in zip(
            pairs, written(model, task, pairs, options), strict=True
        ):
            tokens = model.tokenizer(passage.text + gap + task.answer(sum(pair))).input_ids
            lesson = Lesson((*tokens, model.tokenizer.eos_token_id), len(passage.tokens))
            lessons += [lesson] * repeats
    return lessons


def toy_accuracy(
    model: Model, tasks: Sequence[Task], hold_out: float, options: CycleOptions
) -> pd.DataFrame:
    """On the (input, offset) pairs that were taught and that were not, so that memorising shows."""
    rows = []
    for task in tasks:
        solved = {(p.input, p.offset) for p in pose(model, task, options, task.pairs()).correct}
        taught, held = task.split(hold_out)
        for name, pairs in {"all": taught + held, "taught": taught, "held out": held}.items():
            if pairs:
                rows.append(
                    (task.name, name, len(pairs), *proportion([p in solved for p in pairs]))
                )
    return pd.DataFrame(rows, columns=["task", "pairs", "prompts", "accuracy", "low", "high"])
