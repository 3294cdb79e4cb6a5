"""A steering sweep at the object position: tracetune, and a batched `generate` for each setting."""

import random

import torch
from common import alone, arguments, batched_replies, load, timed, with_block_of

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.steering.replies import attempts, steered_replies


def make_job(options):
    """Ten strengths, up to the stream's own norm, along each of some random directions."""
    model = load(options)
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
    model, prompter, made, settings = make_job(options)
    trials = [(one, setting) for setting in settings for one in made]
    return timed(lambda: steered_replies(tt.Engine(model), prompter, trials, options.tokens))


def generate_for_each_setting(options):
    """A sample of the settings is timed, and scaled up. Replies stop where tracetune's do."""
    model, prompter, made, settings = make_job(options)

    def answer(setting):
        def steer(module, args, rows):
            if rows.shape[1] > 1:  # the prompt, which ends at the object position
                size = setting.strength * rows[:, -1].norm(dim=-1, keepdim=True)
                rows[:, -1] += size * setting.direction.to(rows)

        with model.blocks[setting.layer].register_forward_hook(steer):
            examples, said = [one.example for one in made], [one.said for one in made]
            return batched_replies(model, prompter, examples, options.tokens, said)

    sample = random.Random(0).sample(range(len(settings)), options.sample)
    replies, seconds = timed(lambda: {index: answer(settings[index]) for index in sample})
    return replies, seconds / len(sample) * len(settings)


if __name__ == "__main__":
    sizes = {"settings": 100, "questions": 16, "prefix": 300, "tokens": 64}
    options = arguments(__doc__, **sizes, depth=0.5, sample=4)
    (ours, seconds), memory = alone(tracetune, options)
    print(f"tracetune: {seconds:.0f} s, {memory:.1f} GB")
    (replies, theirs), memory = alone(generate_for_each_setting, options)
    same = [
        reply == ours[index * len(own) + at]
        for index, own in replies.items()
        for at, reply in enumerate(own)
    ]
    print(f"generate: {theirs:.0f} s, {theirs / seconds:.1f}×, {memory:.1f} GB")
    print(f"{sum(same)} of {len(same)} replies are the same")
