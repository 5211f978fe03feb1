"""Cutting a trace into sentences, and finding the shown tokens that a sentence quotes."""

import re
from collections.abc import Iterator
from functools import lru_cache

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from selfrec.core.messages import Prompt, Span

_OPENERS = {"\u201c": "\u201d", "\u300c": "\u300d", "\u300e": "\u300f", '"': '"', "`": "`"}
_LONGEST_QUOTE = 200
"""A quotation mark with no partner within this many characters is taken for a stray one."""
_QUOTATION = re.compile(
    "|".join(rf"{a}[^{b}\n]{{1,{_LONGEST_QUOTE}}}{b}" for a, b in _OPENERS.items())
    + r"|(?<!\w)['\u2018][^'\u2019\s]{1,20}['\u2019](?!\w)"
)
_CLOSERS = "\"'\u201d\u2019\u300d\u300f\uff09)\\]*_`"
# Latin stops need a space after them, which keeps 3.14 and example.org whole. The others do not.
_WIDE_STOPS = "\u3002\uff01\uff1f\uff61\u0964\u0965\u061f\u06d4\u1362\u104b"
_END = re.compile(
    rf"(?<![.!?\u2026])(?P<stop>[.!?\u2026]++)[{_CLOSERS}]*+(?=\s|[\u2e80-\U0003ffff])"
    rf"|[{_WIDE_STOPS}]++[{_CLOSERS}]*+|(?P<line>\n)"
)
_ABBREVIATION = re.compile(r"(?<![\w.])(e\.g|i\.e|vs|cf|approx|mr|mrs|ms|dr|prof)\Z", re.I)
_ITEM_NUMBER = re.compile(r"[\s>*#(_-]*(\d{1,3}|[A-Za-z]|[ivx]{2,4})\Z")
_NEXT = re.compile(r"\s*(.?)")
_LOOK_BACK = 16
LONGEST_SENTENCE = 400
"""In characters. Text with no stops is cut there, at a space if it has one."""

# Scripts from Thai on are written without spaces, so a word there has no edges to look for.
_LETTER = r"[^\W_\u0e00-\u1dff\u2e80-\U0010ffff]"
_PUNCTUATION = re.compile(r"[.,;:!?'\"()*\u2013\u2014\u2018\u2019\u201c\u201d-]+")
_MARK = "[\"'`*\u2018\u2019\u201c\u201d\u00ab\u00bb\u300c\u300d]"
_RUN_OF_WORDS = 4


def sentence_ends(text: str) -> list[int]:
    """Where each sentence ends. The space after it belongs to the next, and the last ends all."""
    ends = [0]
    for end in (*_stops(text), len(text.rstrip())):
        while end - ends[-1] > LONGEST_SENTENCE:
            start, stop = ends[-1], ends[-1] + LONGEST_SENTENCE
            space = text.rfind(" ", start + LONGEST_SENTENCE // 2, stop)
            ends.append(space if space > 0 else stop)
        if text[ends[-1] : end].strip():
            ends.append(end)
    return [*ends[1:-1], len(text)] if len(ends) > 1 else []


def _stops(text: str) -> Iterator[int]:
    quoted = {at for q in _QUOTATION.finditer(text) for at in range(q.start() + 1, q.end())}
    start = 0
    for found in _END.finditer(text):
        if found["line"]:
            yield start + len(text[start : found.start()].rstrip())
        elif found.end() in quoted or (found["stop"] and _goes_on(text, start, found, quoted)):
            continue
        else:
            yield found.end()
        start = found.end()


def _goes_on(text: str, start: int, stop: re.Match[str], quoted: set[int]) -> bool:
    """Whether the sentence that began at `start` goes on after this stop."""
    at = stop.start()
    if stop[0] == ".":
        is_item = at - start <= _LOOK_BACK and _ITEM_NUMBER.match(text, start, at)
        return bool(is_item or _ABBREVIATION.search(text, max(start, at - _LOOK_BACK), at))
    following = _NEXT.match(text, stop.end())
    is_open = at in quoted or stop[0] != stop["stop"] or stop["stop"][-1] in ".\u2026"
    return is_open and bool(following and following[1].islower())


def shown_spans(prompt: Prompt) -> list[Span]:
    """The players' texts that a prompt shows: its labelled spans that have a source."""
    return [s for s in Prompt(prompt.messages).spans() if s.label and s.label.source is not None]


def quoted_in(sentence: str, prompt: Prompt) -> list[int]:
    """Which of `shown_spans` it quotes: whole, or for a longer text, four words in a row."""
    return [i for i, quote in enumerate(_quotes(prompt)) if quote.search(sentence)]


def _quotes(prompt: Prompt) -> list[re.Pattern[str]]:
    parts = (part for message in prompt.messages for part in message.parts)
    rules = " ".join(part for part in parts if isinstance(part, str))
    return [_quote(span.text.strip(), rules) for span in shown_spans(prompt)]


@lru_cache(maxsize=4096)
def _quote(text: str, rules: str) -> re.Pattern[str]:
    """What any prose may hold, such as "the", "1" or a comma, counts only in quotation marks."""
    if not (words := text.split()):
        return re.compile("(?!)")
    starts = range(max(len(words) - _RUN_OF_WORDS, 0) + 1)
    quote = "|".join(_whole(words[at : at + _RUN_OF_WORDS]) for at in starts)
    is_common = text.lower() in ENGLISH_STOP_WORDS or text.isdecimal()
    if is_common or _PUNCTUATION.fullmatch(text) or re.search(_whole(words), rules, re.I):
        quote = rf"(?<!\w){_MARK} ?(?:{quote})[.,]?{_MARK}"
    return re.compile(quote, re.I)


def _whole(words: list[str]) -> str:
    before = rf"(?<!{_LETTER})(?<!{_LETTER}['\u2019])" * bool(re.match(_LETTER, words[0][0]))
    after = f"(?!{_LETTER})" * bool(re.match(_LETTER, words[-1][-1]))
    return before + r"\s+".join(map(re.escape, words)) + after
