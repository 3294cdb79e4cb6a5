"""What the benchmarks share. Each contender runs in a process of its own, one after another."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.model.loading import choose_device, choose_dtype, load_config
from tracetune.model.tokens import shared_length


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--random_weights", action="store_true", help="Take only the model's config and tokenizer."
    )
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def load(options):
    """The same model for every contender. The peers use its stock network."""
    if not options.random_weights:
        return tt.load_model(options.model)
    device = choose_device("auto")
    torch.manual_seed(0)
    with device:
        network = AutoModelForCausalLM.from_config(
            load_config(options.model), dtype=choose_dtype("auto", device)
        )
    return tt.Model.of(network.requires_grad_(False), AutoTokenizer.from_pretrained(options.model))


def few_shot_block(model, tokens):
    """So many tokens of worked examples."""
    questions = tt.load_questions("countries", "train")
    prompter = Prompter(model, questions.examples[-tokens // 30 :])
    return prompter.encode(questions.examples[0])[:tokens]


def with_block_of(tokens, model, questions):
    """The questions, with as many worked examples as come closest to so many shared tokens."""
    worked = [*questions.shots, *tt.load_questions("countries", "train").examples[::-1]]

    def distance(count):
        return abs(
            shared_length(*map(Prompter(model, worked[:count]).encode, questions.examples[:4]))
            - tokens
        )

    return replace(questions, shots=tuple(worked[: min(range(60), key=distance)]))


def batched_replies(model, prompter, examples, max_new_tokens, said=None):
    """With transformers' `generate`, after what each has `said`. It stops as tracetune does."""
    said = said or [()] * len(examples)
    prompts = [[*prompter.encode(e), *tokens] for e, tokens in zip(examples, said, strict=True)]
    model.tokenizer.pad_token_id = prompter.end
    batch = model.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")

    def replies(ids):
        new = ids[:, batch["input_ids"].shape[1] :].tolist()
        return [[*old, *rest][:max_new_tokens] for old, rest in zip(said, new, strict=True)]

    def finished(ids, scores, **_):
        pairs = zip(examples, replies(ids), strict=True)
        ended = [len(r) == max_new_tokens or prompter.is_finished(e, r) for e, r in pairs]
        return torch.tensor(ended, device=ids.device)

    ids = model.network.generate(
        **batch.to(model.device),
        do_sample=False,
        max_new_tokens=max_new_tokens,
        stopping_criteria=[finished],
        pad_token_id=prompter.end,
    )
    return [prompter.reply_text(reply) for reply in replies(ids)]


def timed(work):
    """The result, and the seconds that it took."""
    began = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - began


def alone(contender, *args, start="spawn"):
    """The contender's result, and its process's peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(_with_peak, contender, *args).result()


def _with_peak(contender, *args):
    result = contender(*args)
    if torch.cuda.is_available():
        return result, torch.cuda.max_memory_allocated() / 1e9
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
