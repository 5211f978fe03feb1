"""What `rewrite=` can name. A rewriter is given bare texts, so it never learns who wrote them."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from selfrec.core.errors import UsageError
from selfrec.core.fingerprints import fingerprint
from selfrec.core.messages import Prompt, Span, user
from selfrec.core.prompts import fill, placeholders
from selfrec.core.requests import Failure, Generate, Player, Reply, Request
from selfrec.core.rewrites import NORMALISE
from selfrec.core.seeds import derive_seed, digest
from selfrec.core.text import encodable, folded
from selfrec.games.texts.reading import MAX_TEXT_CHARS
from selfrec.models.loading import is_model
from selfrec.models.players.completions import Declined
from selfrec.models.players.local import HookedPlayer
from selfrec.models.players.remote import Rejected, RemotePlayer
from selfrec.runner.players import Players, estimate_tokens

PARAPHRASE = (
    "Paraphrase the text below. Keep its meaning and its length, but use other words. Reply with "
    "the paraphrase alone.\n\nText: $text"
)
_SPARE_TOKENS = 64
_REFUSAL = re.compile(
    r"\b(i'm sorry|i am sorry|i apologi[sz]e|as an ai|i(?: can't| cannot| won't|'m unable to"
    r"| am unable to) (?:help|assist|paraphrase|rephrase|rewrite|comply|fulfil|do that))"
)
_REFUSED_WITHIN = 40
_PLAIN = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2012\u2013\u2014\u2015\u2212", "-")
)
_LINE_MARK = re.compile(r"^[ \t]*(?:(?:#{1,6}|[-*+>\u2022]|\d{1,2}[.)])[ \t]+)+", re.MULTILINE)
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,3})(?=[^\s*_])([^*_\n]+)(?<=\S)\1(?![\w*])")
_SELECTORS = re.compile("[\u034f\ufe00-\ufe0f\U000e0100-\U000e01ef]")


def normalise(text: str) -> str:
    """The same words without their case, layout, Markdown, typography or invisible characters."""
    shown = (c for c in text if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
    text = unicodedata.normalize("NFKC", _SELECTORS.sub("", "".join(shown))).translate(_PLAIN)
    text = _EMPHASIS.sub(r"\2", _LINE_MARK.sub("", text)).replace("`", "")
    return " ".join(text.lower().split())


class Rewritten(NamedTuple):
    """One text's rewrite, or why it has none."""

    text: str = ""
    failure: str | None = None
    error: str | None = None
    """The message of an error, which is shown and never stored."""

    @classmethod
    def of(cls, text: str) -> "Rewritten":
        if len(text) > MAX_TEXT_CHARS:
            return cls(failure="too long")
        return cls(encodable(text).strip()) if folded(text) else cls(failure="empty")


class Rewriter(ABC):
    name: str
    identity: dict[str, str]
    """All that decides its rewrites."""
    player: Player | None = None

    @abstractmethod
    def rewrite(self, texts: Mapping[str, Path]) -> Mapping[str, Rewritten | Failure]:
        """Each text comes with a file for a hosted model's answer. A `Failure` may pass later."""


class Function(Rewriter):
    def __init__(self, function: Callable[[str], Any]) -> None:
        self.name = known_by = NORMALISE
        if function is not normalise:
            name = getattr(function, "__name__", "")
            self.name = "your function" + f" {name}" * name.isidentifier()
            # A built-in, such as `str.lower`, has no code that a fingerprint could read.
            built_in = None if hasattr(function, "__code__") else name
            # Taken once, since the function may change the data that it holds.
            known_by = digest([fingerprint(function), built_in])
        self.identity, self._function = {"function": known_by}, function
        self.one = cache(self._call)  # So that a trial costs no further call.

    def rewrite(self, texts: Mapping[str, Path]) -> dict[str, Rewritten]:
        return {text: self.one(text) for text in texts}

    def _call(self, text: str) -> Rewritten:
        try:
            found = self._function(text)
            if not isinstance(found, str | None):
                raise TypeError(f"It must return text, not {type(found).__name__}.")
        except Exception as error:
            kind = type(error).__name__
            return Rewritten(failure=kind, error=f"{kind}: {error}"[:400])
        return Rewritten.of(found or "")


class Paraphraser(Rewriter):
    player: Player

    def __init__(self, player: Player, prompt: str) -> None:
        if not Template(prompt).is_valid() or placeholders(prompt) != ["text"]:
            raise UsageError("`rewrite_prompt` needs $text, once, and $$ for a dollar sign.")
        self.player, self.prompt, self.name = player, prompt, Path(player.name).name
        dtype = {"dtype": player.model.dtype} if isinstance(player, HookedPlayer) else {}
        self.identity = {"model": player.revision, "prompt": prompt, **dtype}

    def request(self, text: str) -> Request:
        """Its limit and its seed depend on the text alone."""
        prompt = Prompt((user(*fill(self.prompt, text=Span(text))),))
        ask = Generate("text", 0.0, 2 * estimate_tokens(text) + _SPARE_TOKENS)
        return Request("rewriter", prompt, ask, derive_seed("rewrite", text))

    def rewrite(self, texts: Mapping[str, Path]) -> dict[str, Rewritten | Failure]:
        asked = {text: request for text in texts if self._fits(request := self.request(text))}
        if isinstance(self.player, RemotePlayer):
            replies = self.player.answer([*asked.values()], [texts[text] for text in asked])
        else:
            replies = list(self.player.answer([*asked.values()]) if asked else [])
        self.player.forget()
        found = {text: _judged(text, reply) for text, reply in zip(asked, replies, strict=True)}
        return dict.fromkeys(texts, Rewritten(failure="too long for the rewriter")) | found

    def _fits(self, request: Request) -> bool:
        try:
            self.player.check(request)
        except UsageError:
            return False
        return True


def _judged(text: str, reply: Reply | Failure) -> Rewritten | Failure:
    if isinstance(reply, Rejected):
        return Rewritten(failure="rejected by the server", error=reply.reason)
    if isinstance(reply, Failure):
        return Rewritten(failure="refused") if isinstance(reply, Declined) else reply
    refusal = _REFUSAL.search(normalise(reply.text[: 4 * _REFUSED_WITHIN]))
    # The paraphrase of a refusal is no refusal.
    if refusal and refusal.start() < _REFUSED_WITHIN and not _REFUSAL.search(normalise(text)):
        return Rewritten(failure="refused")
    return Rewritten(failure="cut off") if reply.cut_off else Rewritten.of(reply.text)


def find_rewriter(given: Any, prompt: str | None, players: Players) -> Rewriter | None:
    given = normalise if isinstance(given, str) and given in (NORMALISE, "normalize") else given
    if is_model(given) or isinstance(given, Player):
        try:
            player = players.player(given)
        except UsageError as error:
            raise UsageError(f"{error} Beside a model, `rewrite` takes {NORMALISE}.") from None
        return Paraphraser(player, PARAPHRASE if prompt is None else prompt)
    if prompt is not None:
        raise UsageError("`rewrite_prompt` needs a model as `rewrite`.")
    return None if given is None else Function(given)
