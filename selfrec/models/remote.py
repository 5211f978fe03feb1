"""The player behind an OpenAI-compatible endpoint."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from selfrec.core.errors import UsageError
from selfrec.core.messages import plain_text
from selfrec.core.requests import Failure, Generate, Player, Reply, Request

KEY_VARIABLE = "OPENAI_API_KEY"
_TIMEOUT_SECONDS = 300


class RemotePlayer(Player):
    """Writes free text only: a server shows neither its vocabulary nor its probabilities."""

    def __init__(self, model: str, base_url: str | None = None, concurrency: int = 8) -> None:
        try:
            import openai
        except ImportError:
            raise UsageError("Remote players need the `openai` extra: pip install openai") from None
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        if not self._key and not base_url:
            raise UsageError(f"Set {KEY_VARIABLE}, or give --base-url for a server without keys.")
        if base_url and not _is_address(base_url):
            raise UsageError("--base-url must be an address such as http://localhost:8000/v1.")
        if not model:
            raise UsageError("Name the model after the colon, as in openai:NAME.")
        self._client = openai.OpenAI(
            api_key=self._key or "none", base_url=base_url, timeout=_TIMEOUT_SECONDS
        )
        self._model, self._concurrency = model, concurrency
        self._limit_name = "max_tokens" if base_url else "max_completion_tokens"
        # The address is left out: it may hold a secret, and a server may move.
        self.name = self.revision = f"openai:{model}"

    def check(self, request: Request) -> None:
        if not isinstance(request.ask, Generate) or request.ask.unit != "text":
            raise UsageError(f"{self.name} is remote, so it can only play with --moves free.")

    def answer(self, requests: Sequence[Request]) -> list[Reply | Failure]:
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            return list(threads.map(self._call, requests))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _call(self, request: Request) -> Reply | Failure:
        import openai

        ask, prompt = request.ask, request.prompt
        if not isinstance(ask, Generate):
            raise UsageError(f"{self.name} is remote, so it can only write free text.")
        messages = [{"role": turn.role, "content": turn.text} for turn in prompt.turns()]
        if prompt.reply:  # Few servers let us begin the reply, so we ask for that beginning.
            messages[-1]["content"] += f"\n\nBegin your reply with: {plain_text(prompt.reply)}"
        try:
            completion = self._client.chat.completions.create(  # type: ignore[call-overload]
                model=self._model,
                messages=messages,
                temperature=ask.temperature,
                seed=request.seed % 2**31,
                **{self._limit_name: ask.max_tokens},
            )
            choice = completion.choices[0]
            text = (choice.message.content or "").lstrip()
        except (openai.OpenAIError, ValueError) as error:
            reason = f"{type(error).__name__}: {error}"
            return Failure((reason.replace(self._key, "[key]") if self._key else reason)[:300])
        except (AttributeError, IndexError, TypeError):
            return Failure("The server's answer was not a chat completion.")
        if choice.finish_reason == "error":
            return Failure("The server reported an error partway through the reply.")
        extra = choice.message.model_extra or {}
        text = text.removeprefix(plain_text(prompt.reply))
        # Stops are applied here: some servers refuse them, and others stop the thinking at them.
        end = min((text.index(stop) for stop in ask.stop if stop in text), default=None)
        return Reply(
            text=_encodable(text[:end]),
            reasoning=_encodable(extra.get("reasoning") or extra.get("reasoning_content") or ""),
            cut_off=choice.finish_reason == "length" and end is None,
        )


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _encodable(text: object) -> str:
    """A lone surrogate is valid in JSON, but no tokenizer or file takes it."""
    return str(text).encode(errors="replace").decode()
