"""A steering sweep at the object position: tracetune, and a batched `generate` for each setting."""

import random

import torch
from common import arguments, batched_replies, load, load_peer, prefix_cache, race, with_block_of

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.steering.replies import attempts, steered_replies


def make_job(model, options):
    """Ten strengths, up to the stream's own norm, along each of some random directions."""
    questions = with_block_of(options.prefix, model, tt.load_questions("countries"))
    engine, prompter = tt.Engine(model), Prompter(model, questions.shots)
    made = attempts(engine, prompter, questions.examples[: 2 * options.questions], options.tokens)
    torch.manual_seed(0)
    directions = torch.nn.functional.normalize(torch.randn(options.settings, model.anatomy.width))
    layer = int(options.depth * model.anatomy.layers)
    settings = [
        tt.Steering(directions[index // 10], layer, (index % 10 + 1) / 10, relative=True)
        for index in range(options.settings)
    ]
    return model, prompter, [one for one in made if one.said][: options.questions], settings


def tracetune(options):
    model, prompter, made, settings = make_job(load(options), options)
    trials = [(one, setting) for setting in settings for one in made]
    return lambda: steered_replies(tt.Engine(model), prompter, trials, options.tokens)


def generate_for_each_setting(options):
    """A sample of the settings is timed, and scaled up. Replies stop where tracetune's do."""
    model, prompter, made, settings = make_job(load_peer(options, "fast"), options)
    cache = prefix_cache(model, [one.prompt for one in made])

    def answer(setting):
        def steer(module, args, rows):
            if rows.shape[1] > 1:  # the prompt, which ends at the object position
                size = setting.strength * rows[:, -1].norm(dim=-1, keepdim=True)
                rows[:, -1] += size * setting.direction.to(rows)

        with model.blocks[setting.layer].register_forward_hook(steer):
            examples, said = [one.example for one in made], [one.said for one in made]
            return batched_replies(model, prompter, examples, options.tokens, said, cache)

    sample = random.Random(0).sample(range(len(settings)), options.sample)

    def work():
        return {index: answer(settings[index]) for index in sample}

    work.scale = len(settings) / len(sample)
    return work


if __name__ == "__main__":
    sizes = {"settings": 100, "questions": 16, "prefix": 300, "tokens": 64}
    options = arguments(__doc__, **sizes, depth=0.5, sample=4)
    timings = race({"tracetune": tracetune, "generate": generate_for_each_setting}, options)
    ours, replies = (timing.results[0] for timing in timings.values())
    same = [
        reply == ours[index * len(own) + at]
        for index, own in replies.items()
        for at, reply in enumerate(own)
    ]
    print(f"{sum(same)} of {len(same)} replies are the same")
