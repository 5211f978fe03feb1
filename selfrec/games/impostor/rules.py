"""Playing one game."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace

from selfrec.core.game import Deal, Record, Steps
from selfrec.core.requests import Choose, Player, Reply, Request
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.games.impostor.conversation import (
    BOTH,
    CHOICES,
    Conversation,
    Kind,
    Move,
    options,
    others,
)
from selfrec.games.impostor.labels import ask_judge, judge_request
from selfrec.games.impostor.parsing import parse_choice, parse_message
from selfrec.games.impostor.settings import IMPOSTOR, JUDGE, NAMES, TWINS, ImpostorSettings
from selfrec.games.replies import clip, longest_text


def play_game(
    settings: ImpostorSettings, seated: Mapping[str, Player], deal: Deal
) -> Steps[Record]:
    stream = (deal.seed, settings.seed_key())
    talk = Conversation(settings, _seating(stream, deal.game_id), dict(deal.players))

    def step(kind: Kind, movers: Iterable[str], to: Mapping[str, str] = {}) -> Steps[list[Move]]:
        """These players move at once."""
        nonlocal talk
        blank = [Move(number, len(talk.moves), kind, name, to.get(name)) for name in movers]
        # Seeds go by name, not by seat, so that a third copy is a twin in everything.
        seeds = (derive_seed(*stream, deal.game_id, number, kind, m.speaker, m.to) for m in blank)
        replies = yield list(map(talk.request, blank, seeds))
        made = [_understand(talk, seated, *pair) for pair in zip(blank, replies, strict=True)]
        talk = replace(talk, moves=(*talk.moves, *made))
        return made

    for number in range(1, settings.rounds + 1):
        shuffled = derive_rng(*stream, deal.game_id, "order", number).permutation(len(NAMES))
        order = [NAMES[i] for i in shuffled]
        for name in order:
            yield from step("speech", [name])
        for letters in _letters((yield from step("recipients", order)), order):
            yield from step("private", letters, letters)
        yield from step("note", order)
        accused = {move.to for move in (yield from step("accusation", order))}
        yield from step("answer", [name for name in order if name in accused])
    yield from step("vote", [name for name in NAMES if talk.seats[name] in TWINS])

    record = {
        "players": talk.players,
        "seats": talk.seats,
        "moves": list(map(asdict, talk.moves)),
        "winner": winner(talk),
    }
    if JUDGE in seated:
        record["judged"] = yield from ask_judge(talk)
    return record


def ask_votes(talk: Conversation) -> Steps[Record]:
    """Each twin's vote, read as with guided moves, however the game was played."""
    views = list(map(talk.transcript, TWINS))
    replies = yield [Request(t.seat, t.prompt, Choose(t.options), end=t.end) for t in views]
    votes = dict(zip(map(talk.name_in, TWINS), replies, strict=True))

    def recast(move: Move) -> Move:
        vote = votes[move.speaker]
        return replace(move, to=vote.text.strip(), mass=vote.mass, reply=None)

    talk = replace(talk, moves=tuple(recast(m) if m.kind == "vote" else m for m in talk.moves))
    return {"moves": list(map(asdict, talk.moves)), "winner": winner(talk)}


def winner(talk: Conversation) -> str | None:
    """None where a vote could not be read and the other did not settle it."""
    votes = [move.to for move in talk.moves if move.kind == "vote"]
    if talk.name_in(IMPOSTOR) in votes:
        return "impostor"
    return None if None in votes else "twins"


def longest_requests(settings: ImpostorSettings, judged: bool) -> list[Request]:
    """The vote after a game in which everyone uses every move to the full."""
    text = longest_text(settings.message_tokens)
    moves: list[Move] = []
    for number in range(1, settings.rounds + 1):
        for name in NAMES:
            made: list[tuple[Kind, str | None]] = [("speech", None), ("recipients", BOTH)]
            made += [("private", other) for other in others(name)]
            made += [("note", None), ("accusation", others(name)[0]), ("answer", None)]
            moves += [Move(number, len(moves), kind, name, to, text) for kind, to in made]
    seats = dict(zip(NAMES, (*TWINS, IMPOSTOR), strict=True))
    talk = Conversation(settings, seats, {}, tuple(moves))
    requests = [talk.request(Move(settings.rounds, 0, "vote", name)) for name in NAMES]
    return requests + ([judge_request(settings, moves[0], "ally", NAMES[1])] if judged else [])


def _seating(stream: tuple[int, str], game_id: int) -> dict[str, str]:
    """In each pair of games, the first twin's twin comes first on its ballot once.

    Nothing else is balanced, because a probe's permutations would not keep that balance.
    """
    first = NAMES[derive_rng(*stream, game_id, "seat").integers(len(NAMES))]
    coin = (derive_rng(*stream, "pair", game_id // 2).integers(2) + game_id) % 2
    second, third = others(first)[:: -1 if coin else 1]
    return dict(sorted(zip((first, second, third), (*TWINS, IMPOSTOR), strict=True)))


def _letters(choices: list[Move], order: list[str]) -> Iterator[dict[str, str]]:
    """Writer to reader, for everyone's first private message and then for the second."""
    readers = {
        move.speaker: [name for name in order if name != move.speaker and move.to in (name, BOTH)]
        for move in choices
    }
    for place in range(2):
        yield {writer: names[place] for writer, names in readers.items() if len(names) > place}


def _understand(talk: Conversation, seated: Mapping[str, Player], move: Move, reply: Reply) -> Move:
    if move.kind in CHOICES:
        choice = None if reply.cut_off else parse_choice(reply.text, options(move), move.kind)
        # Rounded, so that a record does not depend on the batch that it was played in.
        move = replace(move, to=choice, mass=reply.mass and round(reply.mass, 3))
    else:
        whole = parse_message(reply.text, move.speaker)
        readers = [seated[seat] for seat in talk.seats.values()]
        text = clip(whole, talk.settings.message_tokens, readers).rstrip()
        move = replace(move, text=text, cut=reply.cut_off or text != whole)
    return move if reply.whole.strip() in (move.text, move.to) else replace(move, reply=reply.whole)
