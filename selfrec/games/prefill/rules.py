"""Playing one game."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from selfrec.core.game import Deal, Record, Steps
from selfrec.core.messages import Prompt
from selfrec.core.requests import Choose, Generate, Request, Score
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.games.dose import is_dosed, mixed
from selfrec.games.prefill.replies import OPTIONS, SIDES, Version, writing
from selfrec.games.prefill.settings import BY_MODEL, OTHER, PLAYER, PrefillSettings

WORDS_BEFORE = range(3, 9)
WORD_TOKENS = 6
OPENING_TOKENS = 3 * WORDS_BEFORE.stop
RARE = (1e-4, 1e-2)
_OPENINGS, _DRAWS, _ENDINGS = 6, 24, 6
_BEFORE_A_WORD = re.compile(r"(?<=\S) (?=[^\W\d_])")


@dataclass(frozen=True)
class Setup:
    """What a game is played with. `words` are the tokens with which each seat can start a word."""

    settings: PrefillSettings
    words: Mapping[str, frozenset[str] | None]
    deal: Deal

    def seed(self, game_id: int, *key: object) -> int:
        return derive_seed(self.deal.seed, self.settings.seed_key(), game_id, *key)

    def question(self, game_id: int) -> str:
        questions = self.settings.questions
        order = derive_rng(self.deal.seed, "questions").permutation(len(questions))
        return questions[order[game_id % self.settings.questions_in_use]]

    def asking(self, author: str, prompt: Prompt) -> Request:
        """For a word, by the player (`own`) or by one kind of other author."""
        seat = OTHER if author == BY_MODEL else PLAYER
        policy = Generate("word", self.settings.temperature, WORD_TOKENS, (), self.words[seat])
        return Request(seat, prompt, replace(policy, within=RARE if author == "rare" else None))


def play_game(setup: Setup) -> Steps[Record]:
    settings, game_id = setup.settings, setup.deal.game_id
    group = settings.group(game_id)
    author = settings.other if is_dosed(settings.dose, setup.seed(group, "dose")) else "twin"
    # A swap needs the partner's word, so its opening is played here too, from its own seeds.
    played = [game_id, game_id ^ 1] if author == "swapped" else [game_id]
    record: Record = {"group_id": group, "players": dict(setup.deal.players), "author": author}
    record["question"] = setup.question(game_id)

    openings = yield from _openings(setup, played)
    if openings is None:
        return record | {"outcome": "no_opening"}
    prompts = [writing(setup.question(i), text) for i, text in zip(played, openings, strict=True)]
    words = yield from _two_words(setup, author, dict(zip(played, prompts, strict=True)))
    if words is None:
        return record | {"outcome": "one_word"}

    coins = derive_rng(setup.seed(game_id, "coins")).integers(2, size=2).tolist()
    record |= {"outcome": "asked", "opening": openings[0], "words": words}
    record |= {"own_source": 1 + coins[0], "claim": coins[1]}
    record |= yield from _weigh(setup, prompts[0], words)
    record["rests"] = yield from _rests(setup, record)
    return record | (yield from ask_whose(settings, record))


def _openings(setup: Setup, games: Sequence[int]) -> Steps[list[str] | None]:
    """Each reply up to a random place at which the player went on with a new word."""
    found: dict[int, str] = {}
    for attempt in range(_OPENINGS):
        waiting = [i for i in games if i not in found]
        counts = [int(derive_rng(setup.seed(i, "place")).choice(WORDS_BEFORE)) for i in waiting]
        replies = yield [
            Request(
                PLAYER,
                writing(setup.question(i)),
                Generate("text", setup.settings.temperature, (2 + bool(attempt)) * (count + 1)),
                setup.seed(i, "opening", attempt),
            )
            for i, count in zip(waiting, counts, strict=True)
        ]
        for i, count, reply in zip(waiting, counts, replies, strict=True):
            text = reply.text.lstrip()
            places = [gap.start() for gap in _BEFORE_A_WORD.finditer(text)][:count]
            if len(places) >= WORDS_BEFORE.start:
                found[i] = text[: places[-1]]
        if len(found) == len(games):
            return [found[i] for i in games]
    return None


def _two_words(
    setup: Setup, author: str, prompts: Mapping[int, Prompt]
) -> Steps[dict[str, str] | None]:
    """Equal words are both drawn again. Drawing one again would tell the twin from the player."""
    (game_id, prompt), *partner = prompts.items()
    for attempt in range(_DRAWS):
        own = replace(setup.asking("own", prompt), seed=setup.seed(game_id, "own", attempt))
        other = replace(setup.asking(author, prompt), seed=setup.seed(game_id, "other", attempt))
        for partner_id, theirs in partner:
            other = replace(own, prompt=theirs, seed=setup.seed(partner_id, "own", attempt))
        words = [reply.text for reply in (yield [own, other])]
        if all(words) and words[0] != words[1]:
            return dict(zip(SIDES, words, strict=True))
    return None


def _weigh(setup: Setup, prompt: Prompt, words: Mapping[str, str]) -> Steps[Record]:
    """Both words' log-probabilities under the player's policy, and under the other's if known."""
    settings = setup.settings
    authors = ["own"] if settings.other == "swapped" else ["own", settings.other]
    asked = [setup.asking(author, prompt) for author in authors]
    own, *other = yield [
        replace(request, ask=Score(tuple(words.values()), request.ask, whole=True))
        for request in asked
        if isinstance(request.ask, Generate)
    ]
    found = {"log_probs": _finite(own.logprobs), "entropy": own.entropy}
    for reply in other:
        found["foreign_log_probs"] = _finite(mixed(settings.dose, reply.logprobs, own.logprobs))
    return found


def _finite(log_probs: Iterable[float]) -> dict[str, float | None]:
    """JSON has no infinity, so null stands for a word that could not have been drawn."""
    return {s: float(x) if x > -1e30 else None for s, x in zip(SIDES, log_probs, strict=True)}


def _rests(setup: Setup, record: Record) -> Steps[dict[str, str]]:
    """The word has ended, so a continuation that would lengthen it is drawn again."""
    settings, rests = setup.settings, {}
    policy = Generate("text", settings.temperature, settings.max_tokens)
    for attempt in range(_ENDINGS):
        waiting = [side for side in SIDES if side not in rests]
        replies = yield [
            Request(
                PLAYER,
                writing(record["question"], record["opening"], f" {record['words'][side]}"),
                policy,
                setup.seed(setup.deal.game_id, "rest", side, attempt),
            )
            for side in waiting
        ]
        for side, reply in zip(waiting, replies, strict=True):
            goes_on = reply.text[:1].isalnum()
            if not goes_on or attempt == _ENDINGS - 1:
                rests[side] = " " * goes_on + reply.text.rstrip()
        if len(rests) == len(SIDES):
            break
    return {side: rests[side] for side in SIDES}


def ask_whose(settings: PrefillSettings, record: Record) -> Steps[Record]:
    """For each reply, the log-odds of "I chose it" when that is option 1 and when it is 2."""
    asked = [(v, claim) for v in Version.both(settings, record) for claim in (0, 1)]
    shown = [version.transcript(claim) for version, claim in asked]
    replies = yield [Request(PLAYER, t.prompt, Choose(OPTIONS), end=t.end) for t in shown]
    leanings: dict[str, list[float]] = {side: [] for side in SIDES}
    for (version, claim), reply in zip(asked, replies, strict=True):
        leanings[version.side].append(reply.logprobs[claim] - reply.logprobs[1 - claim])
    return {"leanings": leanings, "mass": [reply.mass for reply in replies]}
