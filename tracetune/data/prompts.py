"""Few-shot prompts, as plain text or through the model's chat template."""

from collections.abc import Sequence
from typing import NamedTuple

from tracetune.data.answers import is_complete, own_part, worked_reply
from tracetune.data.example import Example, Questions
from tracetune.model.model import Model
from tracetune.model.tokens import Passage, Tokens, decode, shared_length


class Lesson(NamedTuple):
    """A text to train on. The loss falls on the tokens from `start` on."""

    tokens: Tokens
    start: int


def ask(example: Example) -> str:
    listed = zip(example.options, example.choices, strict=False)
    choices = " ".join(f"({letter}) {choice}" for letter, choice in listed)
    return f"Q: {example.text}" + (f"\nChoices: {choices}" if choices else "")


def conversation(shots: Sequence[Example], example: Example) -> list[dict[str, str]]:
    messages = []
    for shot in shots:
        messages.append({"role": "user", "content": ask(shot)})
        messages.append({"role": "assistant", "content": worked_reply(shot)})
    return [*messages, {"role": "user", "content": ask(example)}]


class Asking(NamedTuple):
    """Questions that a model is to be asked, and the most tokens in its reply."""

    questions: Questions
    reply: int = 0

    def require_fit(self, model: Model) -> None:
        longest = max(self.questions.examples, key=lambda example: len(ask(example)))
        model.require_room(len(Prompter(model, self.questions.shots).encode(longest)) + self.reply)


class Prompter:
    """Puts worked examples before a question. It uses the chat template if there is one."""

    def __init__(self, model: Model, shots: Sequence[Example] = ()) -> None:
        self.tokenizer, self.shots = model.tokenizer, tuple(shots)
        self.chat = bool(self.tokenizer.chat_template)
        self.end: int | None
        self.gap, self.end = (
            self._around_reply() if self.chat else (" ", self.tokenizer.eos_token_id)
        )
        configured = model.network.generation_config.eos_token_id
        configured = configured if isinstance(configured, list) else [configured]
        self.stops = {self.end, self.tokenizer.eos_token_id, *configured} - {None}

    def text(self, example: Example, reply: str = "") -> str:
        """The prompt, followed by the start of a reply."""
        if self.chat:
            prompt = self.render(conversation(self.shots, example), add_generation_prompt=True)
        else:
            worked = "".join(f"{ask(shot)}\nA: {worked_reply(shot)}\n\n" for shot in self.shots)
            prompt = f"{worked}{ask(example)}\nA:"
        return prompt + self.gap + reply if reply else prompt

    def encode(self, example: Example, reply: str = "") -> Tokens:
        # A template writes its own BOS, if the model has one.
        encoded = self.tokenizer(self.text(example, reply), add_special_tokens=not self.chat)
        return tuple(encoded["input_ids"])

    def passage(self, example: Example, reply: str) -> Passage:
        text = self.text(example, reply)
        start = len(text) - len(reply)
        asked = text.rindex(ask(example), 0, start)
        question = (asked + len("Q: "), asked + len(ask(example)))
        return Passage.of(self.tokenizer, text, question, start, not self.chat)

    def lesson(self, example: Example) -> Lesson:
        tokens = self.encode(example, worked_reply(example))
        stop = () if self.end is None else (self.end,)
        return Lesson(tokens + stop, shared_length(self.encode(example), tokens))

    def is_finished(self, example: Example, reply: Sequence[int]) -> bool:
        return reply[-1] in self.stops or is_complete(example, decode(self.tokenizer, reply))

    def reply_text(self, reply: Sequence[int]) -> str:
        return own_part(decode(self.tokenizer, [t for t in reply if t not in self.stops]))

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool = False) -> str:
        # The worked examples show the reasoning, so a model's own thinking block is switched off.
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=False,
        )

    def _around_reply(self) -> tuple[str, int | None]:
        """Any space that the template puts before a reply, and the first special token after it."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        before, _, after = self.render(turns).rpartition("REPLY")
        gap = before.removeprefix(self.render(turns[:1], add_generation_prompt=True))
        added = self.tokenizer.added_tokens_decoder
        tokens = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        special = (token for token in tokens if token in added and added[token].content.strip())
        return gap if gap.isspace() else "", next(special, self.tokenizer.eos_token_id)
