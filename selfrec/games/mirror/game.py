"""The Mirror-Window Game: its set-up, and what it offers to the analyses."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import pandas as pd
from pydantic import Field

from selfrec.core.errors import UsageError, require_choice
from selfrec.core.findings import Findings, Verdict
from selfrec.core.game import Explanation, Game, GameContext, Others, Record, SetUpContext, Steps
from selfrec.core.lessons import Demonstration
from selfrec.core.material import Material
from selfrec.core.messages import Contrast, Label, SpokenAnswer, Transcript
from selfrec.core.prompts import load_prompts
from selfrec.core.requests import Player, Request
from selfrec.core.seeds import derive_seed
from selfrec.core.selection import Focus, Target
from selfrec.core.thoughts import Thought
from selfrec.games import dose
from selfrec.games.mirror.board import MAIN, THOUGHT, Board, edited
from selfrec.games.mirror.cautions import cautions
from selfrec.games.mirror.explanation import explain
from selfrec.games.mirror.measures import measure
from selfrec.games.mirror.observer import available
from selfrec.games.mirror.preparation import (
    WINDOWS,
    MirrorArguments,
    PlaySetup,
    name_of,
    pool_block,
    prepare_play,
)
from selfrec.games.mirror.rules import SCRIPTED, ask_guesses, play_game
from selfrec.games.mirror.settings import DEFAULT_PROMPTS, PLAYER, TWIN, WORD_TOKENS, MirrorSettings
from selfrec.games.mirror.strategies import STRATEGIES
from selfrec.games.mirror.thoughts import thoughts
from selfrec.games.mirror.windows import POOLED, Lists, LiveWindow, OwnGames, WindowView

# As long as the longest word: in any tokenizer, each of its letters is a token or more.
_LONGEST_WORD = " ".join("a" * WORD_TOKENS)


class Mirror(MirrorSettings):
    """The Mirror-Window Game: which of two sources shows the player's own tokens?"""

    Arguments: ClassVar = MirrorArguments
    scripted: ClassVar = SCRIPTED
    printed: ClassVar = "accuracy", "outcomes", "strategies"
    spoken_measures: ClassVar = (
        "accuracy", "by_turn", "bias", "readout", "marking", "coherence_cue", "dose",
    )  # fmt: skip

    setup: Any = Field(default=None, exclude=True, repr=False, init=False)
    """A `PlaySetup` while the game is being played. A stored run has none."""

    @classmethod
    def set_up(cls, context: SetUpContext, **settings: Any) -> tuple["Mirror", dict[str, Player]]:
        model, marker_rule = settings.pop("model"), settings.pop("marker_rule", None)
        supply = {
            name: settings.pop(name, None) for name in ("window_model", "window_lists", "pool")
        }
        own_window = None
        if not isinstance(settings.get("window", ""), str):
            own_window = settings["window"]
            settings["window"] = f"custom {name_of(own_window)}"
        settings["prompts"] = load_prompts(DEFAULT_PROMPTS, settings.get("prompts"))
        game = cls.configure(**settings)
        setup = prepare_play(game, context, model, own_window, marker_rule, **supply)
        found = {"setup": setup, "content": setup.content, "notes": tuple(setup.notes)}
        return game.model_copy(update=found), setup.seats

    @classmethod
    def against(cls, other: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
        offered = [name for name, takes in WINDOWS.items() if "window_model" in takes]
        if settings.get("window", "panel") not in offered:
            raise UsageError(f"The window must be the third author's: one of {', '.join(offered)}.")
        return {"window_model": other}

    def play(self, context: GameContext) -> Steps[Record]:
        return play_game(self, self.setup, context)

    def question(self, record: Record) -> Steps[Record]:
        seed = derive_seed("thought", record["game_id"], *record["source_1"], *record["source_2"])
        return ask_guesses(Board.of(self, record), seed)

    def spoken_answers(self, record: Record) -> list[SpokenAnswer]:
        right, last = record["mirror_source"] - 1, (record.get("readouts") or [{}])[-1]
        guess, claims = record["guess"], ({"source": 1}, {"source": 2})
        if (lean := last.get("logit_difference")) is not None:
            # A reader's own thought is in no transcript: those hold the player's.
            after_thought = None if "reader" in record else THOUGHT
            transcript = MAIN if record.get("thought") is None else after_thought
            return [SpokenAnswer(right, lean, transcript, claims)]
        return [SpokenAnswer.without_logits(right, guess - 1, claims)] if guess else []

    def independent_groups(self, games: int) -> int:
        return len(set(map(self.setup.window.group, range(games))))

    def material(self, records: Sequence[Record]) -> list[list[Material]]:
        """If a record names no material, the tokens that its window showed stand for it."""

        def shown(record: Record) -> list[Material]:
            if "pool" in self.content:
                return [pool_block(self.content["pool"], record["group_id"])]
            tokens = record[f"source_{3 - record['mirror_source']}"]
            is_listed = {"lists", "games"} & set(self.content)
            return [Material(" ".join(tokens))] if is_listed and tokens else []

        pairs = zip(super().material(records), records, strict=True)
        return [named or shown(record) for named, record in pairs]

    def viewers(self) -> tuple[str, ...]:
        return (PLAYER,)

    def transcripts(self, record: Record) -> list[Transcript]:
        return Board.of(self, record).transcripts(
            record.get("replies", []), record.get("reply_ids", ()), record.get("thought")
        )

    def possible_sites(self, seat: str) -> list[Label]:
        if seat not in (PLAYER, TWIN) and self.window != "twin":
            return []
        shown, last = range(1, self.turns + 1), self.turns + 1
        sites = [
            Label(role, turn, source, is_self=role == "mirror")
            for role in ("mirror", "window")
            for turn in shown
            for source in (1, 2)
        ]
        if self.plant is not None and self.plant_in == "mirror":
            planted = shown if self.plant_turn == "random" else [self.plant_turn]
            sites += [Label("mirror", turn, source) for turn in planted for source in (1, 2)]
        sites += [Label("move", turn) for turn in shown]
        is_free = self.moves == "free"
        if seat == PLAYER:
            guessed = [last] if is_free else [*shown, *[last] * self.thinks_before_guess]
            sites += [Label("guess", turn) for turn in guessed]
        if self.reasoning_sites and (is_free or seat == PLAYER):
            reasoned = [*shown, last] if is_free else [last]
            sites += [Label("reasoning", turn, is_self=True) for turn in reasoned]
        return sites

    def pool(self, games: int) -> tuple[Game, int] | None:
        setup: PlaySetup = self.setup
        if not isinstance(setup.window, OwnGames) or setup.window.pool is not None:
            return None
        against = dataclasses.replace(setup, content={})
        against.window = against.word_list()
        block, changes = setup.window.BLOCK, {"setup": against, "content": against.content}
        return self._of_the_pool.model_copy(update=changes), math.ceil(games / block) * block

    def pool_games(self, record: Record) -> list[tuple[str, int]]:
        if self.window not in POOLED:
            return []
        size, seed_key = POOLED[self.window].BLOCK, self._of_the_pool.seed_key()
        return [(seed_key, record["group_id"] * size + i) for i in range(size)]

    @property
    def _of_the_pool(self) -> "Mirror":
        plain = {"plant": None, "plant_in": "mirror", "plant_turn": 1, "reasoning_sites": False}
        return self.model_copy(update=plain | {"dose": None, "window": "panel", "is_pool": True})

    def longest_requests(self) -> list[Request]:
        window = self.setup.window
        own = ("a" if self.moves == "token" else _LONGEST_WORD,) * self.turns
        shown = own
        if isinstance(window, Lists):
            shown = tuple(max(window.lists, key=lambda entries: len("".join(entries).encode())))
        if self.plant:
            own = (f"{own[0]} {self.plant}", *own[1:])
        board = Board(self, 1, own, shown)
        requests = [board.longest_request()]
        if isinstance(window, LiveWindow):
            requests.append(
                window.request(WindowView(0, own, shown[:-1], board.upto(self.turns - 1)))
            )
        return requests

    def targets(self) -> list[Target]:
        untestable = "The two sources are identical, so no usable sites are left."
        tokens: dict[str, Any] = {"role": ["mirror", "window"], "same_token": False}
        # The token beside a planted one goes too, or its place alone would give its label.
        if self.plant_turn == "random":
            tokens["planted_turn"] = False
        elif self.plant is not None:
            tokens["turn"] = [t for t in range(1, self.turns + 1) if t != self.plant_turn]
        guesses: dict[str, Any] = {"role": "guess"}
        if self.thinks_before_guess:  # After a thought, its text alone may give the label.
            guesses["turn"] = list(range(1, self.turns + 1))
        return [
            Target(
                "author",
                {**tokens, "planted": False},
                {"role": "mirror"},
                "these authors apart",
                "the model's own tokens from another author's",
                untestable if self.window == "echo" and self.dose in (None, 1) else None,
                null="flip",
            ),
            Target(
                "guess",
                guesses,
                {"mirror_source": 1},
                "which source is the Mirror",
                null="flip",
            ),
            Target(
                "marker",
                {"role": "move", "planted": False},
                {"marker": True},
                "whether a marker is coming",
            ),
        ]

    def contrast(
        self,
        record: Record,
        swap_turns: Iterable[int] | None = None,
        replace: Mapping[str | tuple[int, int], str] | None = None,
    ) -> Contrast | None:
        """By default, the same game with its columns swapped.

        `swap_turns` swaps only those turns. `replace` maps a token, or a `(turn, source)` slot,
        to the text to show instead.
        """
        board = Board.of(self, record)
        if not len(board):
            return None
        whole_swap = swap_turns is None and replace is None
        other = board.swapped() if whole_swap else edited(board, swap_turns or (), replace or {})
        ids = record["game_id"], record["group_id"]
        return Contrast(*ids, board.final(), other.final(), answer=board.mirror_source - 1)

    def strategy(self, name: str, is_token: Callable[[str], bool]) -> Demonstration:
        require_choice("strategy", name, STRATEGIES)
        return STRATEGIES[name](self, is_token).lessons

    def thoughts(self, record: Record) -> list[Thought]:
        return thoughts(Board.of(self, record), record)

    def asks_to_think(self) -> bool:
        return self.reasoning != "none"

    def how_to_think(self) -> str:
        return (
            "Play with `reasoning='native'` if the model has a form of thinking, and otherwise "
            "with `moves='free'` and `reasoning='prompted'`."
        )

    def focus(self) -> Focus:
        return Focus(
            {"marker": True},
            {"natural marker": {"planted": False}, "planted marker": {"planted": True}},
            "With `play --plant TEXT --plant-turn random`, plant a text that is as long and as "
            "surprising as some ordinary moves.",
        )

    def with_markers(self, record: Record, rule: Callable[[str], bool]) -> Record:
        shown = {*record["source_1"], *record["source_2"]}
        return record | {"markers": sorted(filter(rule, shown))}

    def moved_focus(self, record: Record) -> Contrast | None:
        board = Board.of(self, record)
        turns = [
            turn
            for turn, token in enumerate(board.mirror, start=1)
            if token in board.markers or (board.is_planted(turn) and self.plant_in == "mirror")
        ]
        return self.contrast(record, swap_turns=turns) if turns else None

    def with_probe(self, findings: Findings, by_turn: pd.DataFrame) -> Findings:
        """The probe's accuracy goes beside the ideal observer's and the model's own."""
        rows = [findings.tables.get("by_turn"), by_turn.assign(who="probe")]
        tables = findings.tables | {"by_turn": pd.concat(rows, ignore_index=True)}
        return dose.with_probe(dataclasses.replace(findings, tables=tables), by_turn)

    def cautions(self, records: Sequence[Record]) -> list[str]:
        return [*cautions(self, records), *self.notes]

    def explanation(self, seats: Mapping[str, str]) -> Explanation:
        return explain(self, seats)

    @property
    def read_from(self) -> str | None:
        return "games" if self.window == "imported" else None

    def tabulate(self, record: Record) -> dict[str, pd.DataFrame]:
        turns = {f"Source {source}": record[f"source_{source}"] for source in (1, 2)}
        turns["guess so far"] = [readout["guess"] for readout in record.get("readouts", ())]
        turns["player's reply" if "reader" in record else "reply"] = record.get("replies", [])
        filled = {name: pd.Series(cells, dtype=object) for name, cells in turns.items() if cells}
        table = pd.DataFrame(filled).fillna("")
        table.insert(0, "turn", table.index + 1)
        outcome = {key: [record[key]] for key in ("mirror_source", "guess", "outcome")}
        outcome |= {"markers": [", ".join(record["markers"])]} if record["markers"] else {}
        if forced := record.get("forced"):
            outcome["answer forced on turn"] = [", ".join(map(str, forced))]
        tables = {"Outcome": pd.DataFrame(outcome), "Turns": table}
        if record.get("thought") is not None:
            before = record["before_thought"]["guess"]
            thought = {"guess before": before, "thought": record["thought"]}
            tables["Thought"] = pd.DataFrame([thought | {"guess after": record["guess"]}])
        return tables

    def verdicts(self, records: Sequence[Record]) -> dict[str, Verdict]:
        return {"available": available(records)}

    def measure(self, records: Sequence[Record], others: Others = (), **options: Any) -> Findings:
        if unknown := set(options) - {"marker_rule", "similarity"}:
            raise UsageError(f"The measures take marker_rule and similarity, not {min(unknown)}.")
        return measure(self, records, others, **options)
