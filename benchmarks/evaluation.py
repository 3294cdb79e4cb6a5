"""Greedy few-shot rationales: tracetune, and transformers' batched `generate`."""

from common import alone, arguments, batched_replies, load, timed, with_block_of

import tracetune as tt
from tracetune.data.prompts import Prompter


def make_questions(model, options):
    return with_block_of(
        options.prefix, model, tt.load_questions(options.data, limit=options.questions)
    )


def tracetune(options):
    model = load(options)
    questions = make_questions(model, options)
    result, seconds = timed(lambda: tt.evaluate(model, questions, max_new_tokens=options.tokens))
    return [record.reply for record in result.records], seconds


def batched_generate(options):
    """It stops each reply where tracetune does."""
    model = load(options)
    questions = make_questions(model, options)
    prompter = Prompter(model, questions.shots)

    batches = [questions.examples[at : at + 32] for at in range(0, len(questions.examples), 32)]
    return timed(
        lambda: [
            reply
            for batch in batches
            for reply in batched_replies(model, prompter, batch, options.tokens)
        ]
    )


if __name__ == "__main__":
    options = arguments(__doc__, data="countries", questions=32, prefix=300, tokens=128)
    (ours, seconds), memory = alone(tracetune, options)
    print(f"tracetune: {seconds:.1f} s, {memory:.1f} GB")
    (replies, theirs), memory = alone(batched_generate, options)
    same = sum(a == b for a, b in zip(ours, replies, strict=True))
    print(f"generate: {theirs:.1f} s, {theirs / seconds:.1f}×, {memory:.1f} GB")
    print(f"{same} of {len(ours)} replies are the same")
