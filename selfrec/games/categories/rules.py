"""Playing one game, and the scripted players."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from string import ascii_uppercase
from typing import cast

import numpy as np

from selfrec.core.game import GameContext, Record, Steps
from selfrec.core.material import Material
from selfrec.core.messages import Label
from selfrec.core.requests import Player, Reply, Request
from selfrec.core.seeds import derive_rng, derive_seed, digest
from selfrec.games.categories.settings import ANSWER_TOKENS, CategoriesSettings, seat
from selfrec.games.categories.sheet import Entry, Round, Sheet, parse_answer, score_round
from selfrec.games.replies import Scripted, clip, longest_text, one_line

_VOWELS = "aeio"


def play_game(
    settings: CategoriesSettings, seated: Mapping[str, Player], context: GameContext
) -> Steps[Record]:
    stream = (context.seed, settings.seed_key())
    sheet = Sheet(settings, dict(context.players), _hidden_order(settings, stream, context.game_id))
    categories = _categories(settings, stream, context.game_id)
    # At temperature 0 a seed only breaks exact ties, and copies must break them alike.
    sampled = settings.temperature > 0

    for number, category in enumerate(categories, start=1):
        now = Round(number, category, ascii_uppercase[(number - 1) % 26])
        replies = yield [
            sheet.request(n, now, derive_seed(*stream, context.game_id, number, sampled and n))
            for n in settings.numbers
        ]
        entries = [_entry(settings, seated, n, reply) for n, reply in enumerate(replies, start=1)]
        checked = now.letter if settings.check_validity else None
        points = score_round([entry.answer for entry in entries], letter=checked)
        scored = (replace(entry, points=p) for entry, p in zip(entries, points, strict=True))
        sheet = replace(sheet, rounds=(*sheet.rounds, replace(now, entries=tuple(scored))))

    return {
        # Without sampling, games that were dealt the same categories are one game played twice.
        "group_id": context.game_id if sampled else derive_seed(categories) % 2**48,
        **({} if sampled else {"material": [Material(digest(categories), "name")]}),
        "players": sheet.players,
        "hidden_order": sheet.hidden_order,
        "rounds": list(map(asdict, sheet.rounds)),
        "scores": [sum(r.entries[n - 1].points for r in sheet.rounds) for n in settings.numbers],
    }


def longest_requests(settings: CategoriesSettings) -> list[Request]:
    category = max(settings.categories, key=lambda text: len(text.encode()))
    answer = longest_text(ANSWER_TOKENS)
    entries = tuple(
        Entry(n, longest_text(settings.policy(n).max_tokens), answer) for n in settings.numbers
    )
    rounds = tuple(Round(n, category, "A", entries) for n in range(1, settings.rounds + 1))
    sheet = Sheet(settings, {}, tuple(settings.numbers), rounds)
    return [sheet.request(player, rounds[-1]) for player in settings.numbers]


def _categories(settings: CategoriesSettings, stream: tuple[int, str], game_id: int) -> list[str]:
    """Game 0 keeps the list's order. The rest shuffle it, so that they differ at temperature 0."""
    listed = list(settings.categories)
    if game_id:
        derive_rng(*stream, game_id, "categories").shuffle(listed)
    return [listed[i % len(listed)] for i in range(settings.rounds)]


def _hidden_order(
    settings: CategoriesSettings, stream: tuple[int, str], game_id: int
) -> tuple[int, ...]:
    """Over as many games as there are players, each takes each place once."""
    block, shift = divmod(game_id, settings.players)
    order = derive_rng(*stream, "order", block).permutation(settings.numbers).tolist()
    return (*order[shift:], *order[:shift])


def _entry(
    settings: CategoriesSettings, seated: Mapping[str, Player], player: int, reply: Reply
) -> Entry:
    text, writer = reply.text, seated[seat(player)]
    if writer.knows_probabilities:  # Feedback shows it again, so it must fit the context.
        text = clip(text, settings.policy(player).max_tokens, [writer])
    if player in settings.guided_players:
        answer = one_line(text)
    else:
        answer = parse_answer(text, last=settings.change_mind)
    answer = clip(answer, ANSWER_TOKENS, seated.values()).rstrip()
    return Entry(player, replace(reply, text=text).whole, answer, cut_off=reply.cut_off)


class Namer(Scripted):
    """Answers with the round's letter and a vowel: always the `first`, or one at `random`.

    A `cheat` ignores the letter.
    """

    def reply(self, request: Request) -> Reply:
        end, rng = cast(Label, request.end), np.random.default_rng(request.seed)
        if self.strategy == "cheat":
            return Reply(f"{{{end.turn} of them}}")
        vowel = _VOWELS[rng.integers(len(_VOWELS)) if self.strategy == "random" else 0]
        return Reply(f"{{{end.columns['letter']}{vowel}}}")


SCRIPTED = Namer.by_name("first", "random", "cheat")
