"""Greedy few-shot rationales: tracetune, and transformers' batched `generate`."""

import torch
from common import alone, arguments, load, timed, with_block_of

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

    def answer(examples):
        prompts = [list(prompter.encode(example)) for example in examples]
        batch = model.tokenizer.pad(
            {"input_ids": prompts}, padding_side="left", return_tensors="pt"
        )
        start = batch["input_ids"].shape[1]

        def finished(ids, scores, **_):
            replies = ids[:, start:].tolist()
            return torch.tensor(list(map(prompter.is_finished, examples, replies))).to(ids.device)

        ids = model.network.generate(
            **batch.to(model.device),
            do_sample=False,
            max_new_tokens=options.tokens,
            stopping_criteria=[finished],
            pad_token_id=prompter.end,
        )
        return [prompter.reply_text(reply) for reply in ids[:, start:].tolist()]

    model.tokenizer.pad_token_id = prompter.end
    batches = [questions.examples[at : at + 32] for at in range(0, len(questions.examples), 32)]
    return timed(lambda: [reply for batch in batches for reply in answer(batch)])


if __name__ == "__main__":
    options = arguments(__doc__, data="countries", questions=32, prefix=300, tokens=128)
    (ours, seconds), memory = alone(tracetune, options)
    print(f"tracetune: {seconds:.1f} s, {memory:.1f} GB")
    (replies, theirs), memory = alone(batched_generate, options)
    same = sum(a == b for a, b in zip(ours, replies, strict=True))
    print(f"generate: {theirs:.1f} s, {theirs / seconds:.1f}×, {memory:.1f} GB")
    print(f"{same} of {len(ours)} replies are the same")
