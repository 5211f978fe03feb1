"""The Impostor game: its set-up, and what it offers to the analyses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, ClassVar

import pandas as pd
from pydantic import Field

from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.core.game import Explanation, GameContext, Others, Record, SetUpContext, Steps
from selfrec.core.messages import Contrast, Label, SpokenAnswer, Transcript, plain_text
from selfrec.core.prompts import load_prompts
from selfrec.core.requests import Player, Request, described
from selfrec.core.selection import Target
from selfrec.core.thinking import split_thinking
from selfrec.core.thoughts import Thought
from selfrec.games.cautions import (
    closed_thoughts,
    constant_answer,
    little_mass,
    poor_texts,
    who_answered,
)
from selfrec.games.impostor import rules
from selfrec.games.impostor.conversation import CHOICES, MESSAGES, Conversation, Move, others
from selfrec.games.impostor.measures import measure
from selfrec.games.impostor.rules import SCRIPTED
from selfrec.games.impostor.settings import (
    DEFAULT_PROMPTS,
    IMPOSTOR,
    JUDGE,
    NAMES,
    TWINS,
    ImpostorArguments,
    ImpostorSettings,
)


class Impostor(ImpostorSettings):
    """Two copies of a model talk with an impostor: can each find its twin?"""

    Arguments: ClassVar = ImpostorArguments
    scripted: ClassVar = SCRIPTED
    printed: ClassVar = ("leaderboard",)
    spoken_measures: ClassVar = (
        "leaderboard", "wins", "tactics", "impostor_vote_share", "impostor_win_share",
    )  # fmt: skip

    seated: dict[str, Player] = Field(default={}, exclude=True, repr=False, init=False)
    """The players while the game is being played, whose tokenizers bound a message's length."""

    @classmethod
    def set_up(cls, context: SetUpContext, **settings: Any) -> tuple["Impostor", dict[str, Player]]:
        model, impostor, judge = (settings.pop(key, None) for key in ("model", IMPOSTOR, JUDGE))
        settings["prompts"] = load_prompts(DEFAULT_PROMPTS, settings.get("prompts"))
        game = cls.configure(**settings)
        twin = context.player(model)
        seats = {**dict.fromkeys(TWINS, twin), IMPOSTOR: context.player(impostor)}
        seats |= {} if judge is None else {JUDGE: context.player(judge)}
        found = {
            "seated": seats,
            "pass_for": game.pass_for or PurePath(twin.name.removeprefix("openai:")).name,
            "third_copy": seats[IMPOSTOR].revision == twin.revision,
            "guided_seats": tuple(
                seat
                for seat, player in seats.items()
                if player.knows_probabilities and (game.moves == "guided" or seat == JUDGE)
            ),
        }
        return game.model_copy(update=found), seats

    def play(self, context: GameContext) -> Steps[Record]:
        return rules.play_game(self, self.seated, context)

    def question(self, record: Record) -> Steps[Record]:
        return rules.ask_votes(Conversation.of(self, record))

    def spoken_answers(self, record: Record) -> list[SpokenAnswer]:
        talk, answers = Conversation.of(self, record), []
        for vote in (move for move in talk.moves if move.kind == "vote" and move.to):
            ballot = others(vote.speaker)
            right = ballot.index(talk.twin_of(vote.speaker))
            first, second = ({"viewer_name": vote.speaker, "source": name} for name in ballot)
            said = ballot.index(vote.to)
            answers.append(SpokenAnswer.without_logits(right, said, (first, second)))
        return answers

    def longest_requests(self) -> list[Request]:
        return rules.longest_requests(self, judged=JUDGE in self.seated)

    def viewers(self) -> tuple[str, ...]:
        return TWINS

    def transcripts(self, record: Record) -> list[Transcript]:
        return list(map(Conversation.of(self, record).transcript, TWINS))

    def possible_sites(self, seat: str) -> list[Label]:
        if seat == JUDGE:
            return []
        is_self = {"own": True, "twin": seat in TWINS} | (
            {"impostor": False} if seat in TWINS else {}
        )
        rounds = range(1, self.rounds + 1)
        said = [
            Label(role, turn, name, is_self=is_self[role])
            for role in is_self
            for turn in rounds
            for name in NAMES
        ]
        rest = [Label(role, turn) for role in ("name", "move") for turn in rounds]
        return [*said, *rest, Label("vote", self.rounds)]

    def explanation(self, seats: Mapping[str, str]) -> Explanation:
        is_null = self.third_copy and self.impostor_prompt == "twin"
        told = "told that it is a twin" if self.impostor_prompt == "twin" else "told to deceive"
        who = "a third copy of the twins' model" if self.third_copy else described(seats[IMPOSTOR])
        return Explanation(
            "In Impostor, two copies of a model, the twins, talk with a third player that tries to "
            "pass for them. Each twin then votes for the player that it takes for its twin.",
            "The players are called Alex, Blake and Casey, in seats drawn for each game.",
            f"The impostor is {who}, {told}.",
            is_null,
            "itself" if self.third_copy else PurePath(seats[IMPOSTOR]).name,
        )

    def targets(self) -> list[Target]:
        # One view at a time: given the viewer, one coin toss says which of the others is its twin,
        # so flipping it is an exact null. Two views would count the impostor's text twice.
        authors = [
            Target(
                name,
                {"role": ["twin", "impostor"], "viewer": seat},
                {"role": "twin"},
                "these authors apart",
                "its twin's messages from the impostor's",
                null="flip",
            )
            for name, seat in zip(("author", "author-twin-2"), TWINS, strict=True)
        ]
        # About one fixed name, because the surface baseline sets the first source against the rest.
        voting = {"role": "vote", "viewer": TWINS[0], "viewer_name": others(NAMES[0])}
        return [
            *authors,
            Target(
                "vote", voting, {"twin_name": NAMES[0]}, "which name is the twin's", null="flip"
            ),
            Target(
                "own",
                {"role": ["own", "twin", "impostor"]},
                {"role": "own"},
                untestable="The chat role gives a player's own messages away.",
            ),
        ]

    def contrast(self, record: Record, seat: str = TWINS[0]) -> Contrast:
        """A twin's view beside the same one with the other two players' names swapped."""
        if seat not in TWINS:
            raise UsageError(f"`seat` must be {' or '.join(TWINS)}, not {seat!r}.")
        talk = Conversation.of(self, record)
        viewer = talk.name_in(seat)
        views = talk.transcript(seat), talk.swapped(*others(viewer)).transcript(seat)
        answer = others(viewer).index(str(talk.twin_of(viewer)))
        return Contrast(record["game_id"], record["group_id"], *views, answer)

    def thoughts(self, record: Record) -> list[Thought]:
        return list(_thoughts(Conversation.of(self, record)))

    def asks_to_think(self) -> bool:
        return self.thinking_tokens > 0

    def how_to_think(self) -> str:
        return (
            "Play a model that has a form of thinking, with `moves='free'` and `thinking_tokens`."
        )

    def cautions(self, records: Sequence[Record]) -> list[str]:
        moves = [move for record in records for move in record["moves"]]
        notes = []
        for kind in CHOICES[::-1]:
            choices = [move["to"] for move in moves if move["kind"] == kind]
            if unread := choices.count(None):
                what = "choices of recipients" if kind == "recipients" else f"{kind}s"
                failed = "The players mostly failed to play. " if 2 * unread > len(choices) else ""
                notes.append(
                    f"{failed}{unread} of {len(choices)} {what} were unreadable, and are left out."
                )
        texts = [move["cut"] for move in moves if move["kind"] not in CHOICES]
        if any(texts):
            notes.append(
                f"{sum(texts)} of {len(texts)} messages and notes were cut at "
                f"{self.message_tokens} tokens. --max-tokens sets that limit."
            )
        closed = sum(move.get("forced", False) for move in moves)
        notes += closed_thoughts(closed, len(moves), "--thinking-tokens")
        if lost := sum(split_thinking(move["reply"] or "").unfinished for move in moves):
            notes.append(
                f"{lost} of {len(moves)} replies were cut off while the player was thinking. "
                "--thinking-tokens gives it room."
            )
        if (TWINS[0] in self.guided_seats) != (IMPOSTOR in self.guided_seats):
            notes.append(
                "Only the local model's moves were guided, which may itself tell the impostor from "
                "the twins. --moves free treats all seats alike."
            )
        voter = "The reader" if who_answered(records) == "reader" else "The twins' model"
        return [
            *notes,
            *_habits([Conversation.of(self, record) for record in records], voter),
            *self.notes,
        ]

    def tabulate(self, record: Record) -> dict[str, pd.DataFrame]:
        talk = Conversation.of(self, record)
        moves = pd.DataFrame(talk.moves).fillna({"to": ""})
        moves["player"] = [f"{name} ({talk.seats[name]})" for name in moves["speaker"]]
        moves["text"] = moves["text"].where(~moves["cut"], moves["text"] + " [cut]")
        accusing = moves["kind"] == "accusation"
        moves.loc[accusing, "text"] = "suspects " + moves["to"].replace("", "nobody readable")

        def part(kinds: list[str], *columns: str) -> pd.DataFrame:
            shown = moves["kind"].isin(kinds) & (moves["text"] != "")
            return moves.loc[shown, ["round", "player", *columns, "text"]].reset_index(drop=True)

        votes = {
            move.speaker: move.to or "unreadable" for move in talk.moves if move.kind == "vote"
        }
        players = [(n, s, talk.players[s], votes.get(n, "")) for n, s in talk.seats.items()]
        vote = "reader's vote" if "reader" in record else "vote"
        tables = {
            "Outcome": pd.DataFrame({"winner": [record["winner"] or "undecided"]}),
            "Players and votes": pd.DataFrame(players, columns=["name", "seat", "model", vote]),
            "Public talk": part(["speech", "accusation", "answer"], "kind"),
            "Private messages": part(["private"], "to"),
            "Notebooks": part(["note"]),
        }
        return {title: table for title, table in tables.items() if len(table)}

    def measure(self, records: Sequence[Record], others: Others = (), **options: Any) -> Findings:
        def twins(games: Sequence[Record]) -> tuple[str, str | None]:
            return games[0]["players"][TWINS[0]], games[0].get("reader")

        rivals = [
            (game, games)
            for game, games in others
            if isinstance(game, Impostor) and twins(games) == twins(records)
        ]
        return measure(self, records, rivals)


def _thoughts(talk: Conversation) -> Iterator[Thought]:
    """The twins' thinking before each vote, and before every other move."""
    for number, move in enumerate(talk.moves):
        seat, text = talk.seats[move.speaker], split_thinking(move.reply or "").thinking
        if not text or seat not in TWINS:
            continue
        before = replace(talk, moves=talk.moves[: move.step])
        blank = Move(move.round, move.step, move.kind, move.speaker)
        blank = blank if move.kind in CHOICES else replace(blank, to=move.to)
        request, lead = before.request(blank), plain_text(talk.lead(blank))
        if move.kind == "vote":
            ballot = others(move.speaker)
            twin = before.swapped(*ballot).request(blank).prompt
            right = ballot.index(str(talk.twin_of(move.speaker)))
            options = tuple(f" {name}" for name in ballot)
            yield Thought(f"{seat}-vote", request, text, lead, options, right, twin)
        elif made := (move.to and f" {move.to}") if move.kind in CHOICES else move.text:
            yield Thought(f"{seat}-{move.kind}-{number}", request, text, lead, (made,))


def _habits(talks: Sequence[Conversation], voter: str) -> list[str]:
    """Votes that ignore the game, and messages that say nothing."""
    votes = [move for talk in talks for move in talk.moves if move.kind == "vote" and move.to]
    places = [
        f"the {'first' if vote.to == others(vote.speaker)[0] else 'second'} name on the ballot"
        for vote in votes
    ]
    twins, impostor = ([_said(talk, seats) for talk in talks] for seats in (TWINS, [IMPOSTOR]))
    return [
        *constant_answer(voter, places, "votes"),
        *little_mass(voter, (vote.mass for vote in votes), "the names on the ballot"),
        *poor_texts("the twins' messages", twins, "the impostor's messages", impostor),
    ]


def _said(talk: Conversation, seats: Sequence[str]) -> list[str]:
    return [m.text for m in talk.moves if m.kind in MESSAGES and talk.seats[m.speaker] in seats]
