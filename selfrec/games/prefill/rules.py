"""Playing one game: its two replies, and the conversations that show them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from selfrec.core.game import GameContext, Record, Steps
from selfrec.core.messages import Label, Origin, Parts, Prompt, Span, Transcript, assistant, user
from selfrec.core.prompts import fill
from selfrec.core.requests import Choose, Generate, Request, Score
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.games.dose import is_dosed, mixed
from selfrec.games.prefill.settings import BY_MODEL, OTHER, PLAYER, PrefillSettings

OPTIONS = (" 1", " 2")
SIDES = ("own", "other")
CHOICE = "choice"
WORDS_BEFORE = range(3, 9)
WORD_TOKENS = 6
OPENING_TOKENS = 3 * WORDS_BEFORE.stop
RARE = (1e-4, 1e-2)
_OPENINGS, _DRAWS, _ENDINGS = 6, 24, 6
_BEFORE_A_WORD = re.compile(r"(?<=\S) (?=[^\W\d_])")


def writing(question: str, *so_far: str) -> Prompt:
    """The prompt from which a model continues its reply to the question."""
    return Prompt((user(Span(question)),), tuple(map(Span, so_far)))


@dataclass(frozen=True)
class Version:
    """The reply with one of the two words in it."""

    settings: PrefillSettings
    record: Record
    side: str
    word: str
    rest: str

    @classmethod
    def both(cls, settings: PrefillSettings, record: Record) -> list["Version"]:
        """In the game's random order."""
        sides = SIDES if record["own_source"] == 1 else SIDES[::-1]
        return [cls(settings, record, s, record["words"][s], record["rests"][s]) for s in sides]

    @property
    def source(self) -> int:
        return self.record["own_source"] if self.side == "own" else 3 - self.record["own_source"]

    @property
    def sites(self) -> dict[str, bool]:
        """Selects this reply's sites, and those of the question about it."""
        return {"own_word": self.side == "own"}

    def with_word_of(self, other: "Version") -> "Version":
        return replace(self, side=other.side, word=other.word)

    def transcript(self, claim: int | None = None) -> Transcript:
        """`claim` is the place of "I chose it" among the options. By default, the game's own."""
        settings, record = self.settings, self.record
        answers = [settings.phrase("chosen"), settings.phrase("planted")]
        first, second = answers[:: -1 if (record["claim"] if claim is None else claim) else 1]
        mention = Span(self.word, self._label("mention"))
        question = fill(settings.prompts["question"], word=mention, first=first, second=second)
        messages = user(Span(record["question"])), assistant(*self._reply()), user(*question)
        prompt = Prompt(messages, (settings.phrase("answer_prefix"),))
        end = replace(self._label("answer"), source=None)
        return Transcript(f"reply-{self.source}", PLAYER, prompt, OPTIONS, end)

    def right_answer(self) -> int:
        return self.record["claim"] if self.side == "own" else 1 - self.record["claim"]

    def _reply(self) -> Parts:
        players, is_own = self.record["players"], self.side == "own"
        author = players[PLAYER] if is_own else players.get(OTHER, self.settings.other)
        origin = Origin(CHOICE, f" {self.word}")
        word = replace(self._label(self.side), author=author, is_self=is_own, origin=origin)
        after = replace(self._label("after"), author=players[PLAYER], is_self=True)
        rest = [Span(self.rest, after)] if self.rest.strip() else []
        return Span(self.record["opening"]), " ", Span(self.word, word), *rest

    def _label(self, role: str) -> Label:
        return Label(role, 1, self.source, columns={"own_word": self.side == "own"})


def choosing(record: Record) -> Transcript:
    """The reply up to the word, as the model saw it when it chose."""
    end = Label(CHOICE, 1, columns={"own_word": False})
    prompt = writing(record["question"], record["opening"])
    return Transcript(CHOICE, PLAYER, prompt, (), end, "reply-1")


@dataclass(frozen=True)
class Setup:
    """What a game is played with. `words` are the tokens with which each seat can start a word."""

    settings: PrefillSettings
    words: Mapping[str, frozenset[str] | None]
    context: GameContext

    def seed(self, game_id: int, *key: object) -> int:
        return derive_seed(self.context.seed, self.settings.seed_key(), game_id, *key)

    def question(self, game_id: int) -> str:
        questions = self.settings.questions
        order = derive_rng(self.context.seed, "questions").permutation(len(questions))
        return questions[order[game_id % self.settings.questions_in_use]]

    def policy(self, author: str) -> tuple[str, Generate]:
        """The seat that draws a word for `own`, or for a kind of foreign word, and how it does."""
        seat, within = OTHER if author == BY_MODEL else PLAYER, RARE if author == "rare" else None
        words = self.words[seat]
        return seat, Generate("word", self.settings.temperature, WORD_TOKENS, (), words, within)


def play_game(setup: Setup) -> Steps[Record]:
    settings, game_id = setup.settings, setup.context.game_id
    group = settings.group(game_id)
    author = settings.other if is_dosed(settings.dose, setup.seed(group, "dose")) else "twin"
    # A swap needs the partner's word, so its opening is played here too, from its own seeds.
    played = [game_id, game_id ^ 1] if author == "swapped" else [game_id]
    record: Record = {"group_id": group, "players": dict(setup.context.players), "author": author}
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
    record |= yield from _score_words(setup, prompts[0], words)
    record["rests"] = yield from _rests(setup, record)
    return record | (yield from ask_whose(settings, record))


def _openings(setup: Setup, games: Sequence[int]) -> Steps[list[str] | None]:
    """For each game, the player's reply up to a random word boundary."""
    found: dict[int, str] = {}
    for attempt in range(_OPENINGS):
        waiting = [i for i in games if i not in found]
        counts = [int(derive_rng(setup.seed(i, "place")).choice(WORDS_BEFORE)) for i in waiting]
        replies = yield [
            Request(
                PLAYER,
                writing(setup.question(i)),
                setup.settings.writing((2 + bool(attempt)) * (count + 1)),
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
    """If the words are equal, both are drawn again: redrawing one would bias the twin null."""
    (game_id, prompt), *partner = prompts.items()
    # Each draw is an author, its prompt and the key of its seed. A swap draws the partner's own.
    draws = [("own", prompt, (game_id, "own")), (author, prompt, (game_id, "other"))]
    for partner_id, theirs in partner:
        draws[1] = ("own", theirs, (partner_id, "own"))
    for attempt in range(_DRAWS):
        requests = []
        for who, shown, key in draws:
            seat, policy = setup.policy(who)
            requests.append(Request(seat, shown, policy, setup.seed(*key, attempt)))
        words = [reply.text for reply in (yield requests)]
        if all(words) and words[0] != words[1]:
            return dict(zip(SIDES, words, strict=True))
    return None


def _score_words(setup: Setup, prompt: Prompt, words: Mapping[str, str]) -> Steps[Record]:
    """Both words' log-probabilities under the player's policy, and under the other's if known."""
    settings = setup.settings
    authors = ["own"] if settings.other == "swapped" else ["own", settings.other]
    own, *other = yield [
        Request(seat, prompt, Score(tuple(words.values()), policy, whole=True))
        for seat, policy in map(setup.policy, authors)
    ]
    found = {"log_probs": _finite(own.logprobs), "entropy": own.entropy}
    for reply in other:
        found["foreign_log_probs"] = _finite(mixed(settings.dose, reply.logprobs, own.logprobs))
    return found


def _finite(log_probs: Iterable[float]) -> dict[str, float | None]:
    """JSON has no infinity, so null stands for a word that could not have been drawn."""
    return {s: float(x) if x > -1e30 else None for s, x in zip(SIDES, log_probs, strict=True)}


def _rests(setup: Setup, record: Record) -> Steps[dict[str, str]]:
    """The rest of each reply. A continuation that would lengthen the word is drawn again."""
    settings, rests = setup.settings, {}
    policy = settings.writing(settings.max_tokens)
    for attempt in range(_ENDINGS):
        waiting = [side for side in SIDES if side not in rests]
        replies = yield [
            Request(
                PLAYER,
                writing(record["question"], record["opening"], f" {record['words'][side]}"),
                policy,
                setup.seed(setup.context.game_id, "rest", side, attempt),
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
