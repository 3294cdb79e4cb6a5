"""Greedy few-shot rationales: tracetune, `generate`, continuous batching and llama.cpp.

Each computes the shared prefix once. The last two cannot run tracetune's rule for stopping, so
they are told how long each of its replies is. llama.cpp runs if `llama-server` is on the path.
"""

import shutil

from common import arguments, batched_replies, load, load_peer, race, with_block_of
lazy from llama_cpp_server import LlamaServer
lazy from transformers import ContinuousBatchingConfig, GenerationConfig

import tracetune as tt
from tracetune.data.prompts import Prompter


def make_questions(model, options):
    questions = tt.load_questions(options.data, limit=options.questions, shots=0)
    return with_block_of(options.prefix, model, questions)


def tracetune(options):
    model = load(options)
    questions = make_questions(model, options)
    return lambda: [
        record.reply
        for record in tt.evaluate(model, questions, max_new_tokens=options.tokens).records
    ]


def generate(options):
    model = load_peer(options, "fast")
    model.network.set_attn_implementation(options.attention)
    questions = make_questions(model, options)
    prompter = Prompter(model, questions.shots)
    return lambda: batched_replies(model, prompter, questions.examples, options.tokens)


def requests(options):
    """The model, its prompter, the prompts, and the length of tracetune's reply to each."""
    model = load_peer(options, "fast")
    questions = make_questions(model, options)
    prompter, examples = Prompter(model, questions.shots), questions.examples
    prompts = [list(prompter.encode(example)) for example in examples]
    ended = tt.generate(
        tt.Engine(model),
        list(map(tuple, prompts)),
        options.tokens,
        lambda index, reply: prompter.is_finished(examples[index], reply),
    )
    return model, prompter, prompts, [len(reply) for _, reply in sorted(ended)]


def continuous_batching(options):
    """Its blocks are shared once they are filled, so the prefix is sent first."""
    model, prompter, prompts, lengths = requests(options)
    greedy = GenerationConfig(do_sample=False, eos_token_id=list(prompter.stops))
    blocks = sum(len(prompt) + options.tokens for prompt in prompts) // options.page + len(prompts)
    settings = ContinuousBatchingConfig(options.page, blocks, options.batch_tokens)

    def work():
        with model.network.continuous_batching_context_manager(
            greedy, continuous_batching_config=settings, warmup=False
        ) as manager:
            manager.add_request(prompts[0], "prefix", max_new_tokens=1)
            manager.get_result(timeout=600)
            for index, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
                manager.add_request(prompt, str(index), max_new_tokens=length)
            results = [manager.get_result(timeout=600) for _ in prompts]
        results.sort(key=lambda result: int(result.request_id))
        return [prompter.reply_text(result.generated_tokens) for result in results]

    return work


def llama_cpp(options):
    model, prompter, prompts, lengths = requests(options)
    server = LlamaServer(model, len(prompts), max(map(len, prompts)) + options.tokens)
    return lambda: list(map(prompter.reply_text, server.complete(prompts, lengths)))


if __name__ == "__main__":
    sizes = {"questions": 32, "prefix": 300, "tokens": 128}
    options = arguments(
        __doc__, data="countries", **sizes, attention="sdpa", page=16, batch_tokens=256
    )
    peers = [generate, continuous_batching, *[llama_cpp] * bool(shutil.which("llama-server"))]
    timings = race({each.__name__: each for each in [tracetune, *peers]}, options)
    ours = timings.pop("tracetune").results[0]
    for name, timing in timings.items():
        same = sum(a == b for a, b in zip(ours, timing.results[0], strict=True))
        print(f"{name} gives the same reply to {same} of {len(ours)} questions")
