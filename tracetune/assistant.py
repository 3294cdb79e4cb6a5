"""The optional assistant: an OpenAI-compatible chat endpoint that the user names."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tracetune.errors import InputError

type Messages = Sequence[dict[str, str]]

KEY_VARIABLE = "TRACETUNE_ASSISTANT_KEY"
"""Not OPENAI_API_KEY, which must not go to whichever other endpoint is named."""
_RETRIES = 4


def json_object(reply: str) -> dict[str, Any]:
    """The JSON object in a reply, which may be wrapped in prose or a code fence. Else, empty."""
    try:
        return json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
    except ValueError:
        return {}


class Assistant:
    """Safe to use from several threads. Replies are cached on disk, so none is paid for twice."""

    def __init__(self, url: str, model: str, cache: str | Path | None = None) -> None:
        try:
            import openai
        except ImportError as error:
            raise InputError(
                "The assistant needs the `openai` package. Install it with pip."
            ) from error
        self.url, self.model = url, model
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.cache = Path(cache or Path(home, "tracetune", "assistant"))
        self.cache.mkdir(parents=True, exist_ok=True)
        key = os.environ.get(KEY_VARIABLE, "").strip() or "none"
        self._client = openai.OpenAI(base_url=url, api_key=key, max_retries=_RETRIES)

    def ask[Parsed](
        self,
        messages: Messages,
        parse: Callable[[str], Parsed | None],
        *,
        attempts: int = 1,
        seed: int = 0,
        **options: Any,
    ) -> Parsed | None:
        """The first reply that `parse` accepts. `options` go into the request, as `temperature`."""
        for attempt in range(attempts):
            request = {"model": self.model, "messages": messages, "seed": seed + attempt, **options}
            if (parsed := parse(self._cached(request))) is not None:
                return parsed
        return None

    def _cached(self, request: dict[str, Any]) -> str:
        name = hashlib.sha256(json.dumps([self.url, request], sort_keys=True).encode()).hexdigest()
        path = self.cache / f"{name}.txt"
        if not path.exists():
            reply = self._send(request)
            with tempfile.NamedTemporaryFile(dir=self.cache, delete=False) as draft:
                draft.write(reply.encode())
            Path(draft.name).replace(path)
        return path.read_bytes().decode()

    def _send(self, request: dict[str, Any]) -> str:
        import openai

        try:
            return self._client.chat.completions.create(**request).choices[0].message.content or ""
        except (openai.OpenAIError, AttributeError, IndexError, TypeError, ValueError) as error:
            # Some servers quote the key when they refuse it, so the error itself is not passed on.
            key = os.environ.get(KEY_VARIABLE, "").strip()
            reason = str(error).replace(key, "[key]") if key else str(error)
            raise InputError(
                f"The assistant at {self.url} gave no chat completion: {reason}. "
                f"Check --assistant_url, --assistant_model and {KEY_VARIABLE}."
            ) from None
