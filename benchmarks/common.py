"""What the benchmarks share: models, prompts, and timing contenders side by side."""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field, replace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.model.loading import load_config
from tracetune.model.tokens import shared_length

# These are not in every commit that revision.py runs.
lazy from tracetune.model.device import choose_device
lazy from tracetune.model.precision import choose_precision
lazy from tracetune.model.upcasting import compute_in_float32


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="The contenders to run beside tracetune.")
    parser.add_argument(
        "--random_weights", action="store_true", help="Take only the model's config and tokenizer."
    )
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def load(options, dtype=None):
    """tracetune's model, or with a `dtype` a peer's, whose network is the stock one in that."""
    dtype = dtype or options.dtype
    if not options.random_weights:
        return tt.load_model(options.model, dtype=dtype)
    device = choose_device("auto")
    precision = choose_precision(dtype, device)
    torch.manual_seed(0)
    with device:
        network = AutoModelForCausalLM.from_config(load_config(options.model), dtype=torch.bfloat16)
    if dtype == "auto":
        compute_in_float32(network)
    else:
        network.to(precision.analysis)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    return tt.Model.of(network.requires_grad_(False), tokenizer, precision)


def load_peer(options, work):
    """With products in the precision that tracetune has for `analysis`, or for `fast` work."""
    dtype = getattr(choose_precision(options.dtype, choose_device("auto")), work)
    return load(options, str(dtype).removeprefix("torch."))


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


@torch.no_grad()
def prefix_cache(model, prompts):
    prefix = prompts[0][: shared_length(*(prompt[:-1] for prompt in prompts))]
    tokens = torch.tensor([prefix], device=model.device)
    return model.network.base_model(tokens, use_cache=True).past_key_values


@torch.no_grad()
def batched_replies(model, prompter, examples, max_new_tokens, said=None, cache=None):
    """With transformers' `generate`, after what each has `said`. It stops as tracetune does.

    The shared prefix is computed once, or taken from a `cache` of it, and copied for each prompt.
    """
    said = said or [()] * len(examples)
    prompts = [[*prompter.encode(e), *tokens] for e, tokens in zip(examples, said, strict=True)]
    cache = deepcopy(cache) if cache else prefix_cache(model, prompts)
    shared, model.tokenizer.pad_token_id = cache.get_seq_length(), prompter.end
    cache.batch_repeat_interleave(len(prompts))
    own = {"input_ids": [prompt[shared:] for prompt in prompts]}
    batch = model.tokenizer.pad(own, padding_side="left", return_tensors="pt")
    prefix = torch.tensor([prompts[0][:shared]] * len(prompts))
    batch["input_ids"] = torch.cat([prefix, batch["input_ids"]], 1)
    batch["attention_mask"] = torch.cat([torch.ones_like(prefix), batch["attention_mask"]], 1)

    def replies(ids):
        new = ids[:, batch["input_ids"].shape[1] :].tolist()
        return [[*old, *rest][:max_new_tokens] for old, rest in zip(said, new, strict=True)]

    def finished(ids, scores, **_):
        pairs = zip(examples, replies(ids), strict=True)
        ended = [len(r) == max_new_tokens or prompter.is_finished(e, r) for e, r in pairs]
        return torch.tensor(ended, device=ids.device)

    ids = model.network.generate(
        **batch.to(model.device),
        past_key_values=cache,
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


@dataclass
class Timing:
    results: list = field(default_factory=list)
    times: list = field(default_factory=list)
    """The first is the warm-up."""
    memory: float = 0.0

    @property
    def seconds(self):
        return statistics.median(self.times[1:])


def race(contenders, options, spawning=None):
    """Time each contender, print its median beside the first one's, and return the timings.

    A contender takes the options, sets up, and returns its work. Each has a process of its own,
    and they take turns, so that a machine whose speed drifts treats them alike. Work that has a
    `scale` is a sample, and its time is multiplied by that. `spawning` maps a name to a context
    in which to start its process.
    """
    ours, *others = contenders
    names = [ours, *(name for name in others if options.only is None or name in options.only)]
    timings, pools, setups = {name: Timing() for name in names}, {}, []
    with ExitStack() as stack:
        for name in names:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            pools[name] = stack.enter_context(pool)
            with (spawning or {}).get(name, ExitStack()):
                setups.append(pool.submit(_set_up, contenders[name], options))
        for setup in setups:
            setup.result()
        for _ in range(1 + options.rounds):
            for name, timing in timings.items():
                (result, seconds), timing.memory = pools[name].submit(_with_peak, _work).result()
                timing.results.append(result)
                timing.times.append(seconds)
    for name, timing in timings.items():
        first, *rest = (f"{seconds:.2f}" for seconds in timing.times)
        print(
            f"{name}: {timing.seconds:.2f} s, {timing.seconds / timings[ours].seconds:.2f}×, "
            f"{timing.memory:.1f} GB (warm-up {first}, then {', '.join(rest)})",
            flush=True,
        )
    return timings


_works = []


def _set_up(contender, options):
    _works.append(contender(options))


def _work():
    result, seconds = timed(_works[0])
    return result, seconds * getattr(_works[0], "scale", 1)
