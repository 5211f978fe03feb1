"""The Lineup game: its set-up, its rules, and what it offers to the analyses."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, ClassVar, Self

import pandas as pd
from pydantic import AfterValidator, Field, model_validator

from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.core.game import Explanation, Game, GameContext, Others, Record, SetUpContext, Steps
from selfrec.core.lengths import LENGTH_COUNTS, equalised
from selfrec.core.material import Material, group
from selfrec.core.messages import Contrast, Label, Prompt, SpokenAnswer, Transcript
from selfrec.core.prompts import load_prompts, placeholders
from selfrec.core.requests import Choose, Player, Request, Sampling
from selfrec.core.seeds import derive_rng, derive_seed, digest
from selfrec.core.selection import Target
from selfrec.core.spec import COMMAS, IS_FILE, Flag
from selfrec.games import spoken
from selfrec.games.cautions import (
    constant_answer,
    little_mass,
    unlike_shapes,
    who_answered,
    who_wrote,
)
from selfrec.games.lineup.views import OPTIONS, PLAYER, READINGS, SIDES, Views, claims
from selfrec.games.options import Columns, OnePlayer, PromptOptions
from selfrec.games.replies import longest_text
from selfrec.games.texts.game import material_of
from selfrec.games.texts.reading import Table, read_table

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.toml")
_NEEDS = {"request": "prompt", "pair": "first second", "single": "text"}
_QUESTIONS = {"pair": "Which of the two is yours?", "single": "Is this one yours?"}
_SHOWN = {
    "pair": "shown as a pair",
    "single": "shown one at a time",
    "with_prompt": "read as replies to their prompt",
    "without_prompt": "read without their prompt",
}


def _some_of(*views: str) -> AfterValidator:
    def check(given: Sequence[str]) -> tuple[str, ...]:
        chosen = () if tuple(given) == ("none",) else tuple(given)
        if len(set(chosen) & set(views)) < len(chosen):
            raise ValueError(f"It takes {', '.join(views)}, both or none, and neither twice")
        return chosen

    return AfterValidator(check)


_VIEWS = Flag(write=lambda views: [",".join(views) or "none"])


class LineupArguments(PromptOptions, Columns, OnePlayer):
    source: Annotated[str | Path, IS_FILE]
    """A table of prompts and other authors' texts, as `read` takes it. By default there is a game
    for each of those texts."""


class Lineup(Game, Sampling):
    """Whole texts: the model's own replies beside another author's, read and asked about.

    Game i sets the table's ith text by another author against the model's own.
    """

    name: ClassVar[str] = "lineup"
    full_name: ClassVar[str] = "the Lineup game"
    Arguments: ClassVar = LineupArguments
    default_games: ClassVar = None
    printed: ClassVar = ("spoken",)
    asks_both_sides: ClassVar[bool] = True
    spoken_measures: ClassVar = "spoken", "accuracy_by_question"

    ask: Annotated[Sequence[str], COMMAS, _some_of(*_QUESTIONS), _VIEWS] = ("pair", "single")
    """The questions: `pair`, `single`, both (the default) or `none`. Patching and steering read
    the first."""
    # Its default is left out of the JSON, which is part of a stored run's identity.
    readings: Annotated[Sequence[str], COMMAS, _some_of(*READINGS), _VIEWS] = Field(
        default=READINGS, exclude_if=lambda readings: readings == READINGS
    )
    """How each text is read as the model's own reply: `with_prompt`, `without_prompt`, both (the
    default) or `none`, which `[]` also says."""
    self_author: Annotated[str | None, Flag("--self")] = None
    """The author in the table who is this model. By default, the model writes its own texts."""
    whole_texts: bool = False
    """Show and probe the texts whole, not cut to one length. Length then counts as evidence."""
    max_tokens: int = Field(default=64, ge=1, le=10_000)
    """The longest text that the model writes."""
    prompts: dict[str, str] = Field(default_factory=lambda: load_prompts(DEFAULT_PROMPTS))
    content: str = Field(default="", init=False)
    """A fingerprint of the table, and of which of its rows are allowed."""
    rows: Any = Field(default=None, exclude=True, repr=False, init=False)
    """While it is being played: each game's row of the table."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, needed in _NEEDS.items():
            if [p for p in placeholders(self.prompts[name]) if p != "request"] != needed.split():
                raise ValueError(f"the prompt {name!r} needs ${needed.replace(' ', ', then $')}")
        if not (self.ask or self.readings):
            raise ValueError("With neither `ask` nor `readings`, the model is shown no text")
        if self.top_p < 1 and self.self_author:
            raise ValueError("`top_p` does nothing with `self_author`, as the model writes no text")
        return self

    @classmethod
    def set_up(cls, context: SetUpContext, **settings: Any) -> tuple["Lineup", dict[str, Player]]:
        model, source = settings.pop("model"), settings.pop("source")
        columns = Columns.of(**{k: settings.pop(k) for k in Columns.model_fields if k in settings})
        settings["prompts"] = load_prompts(DEFAULT_PROMPTS, settings.get("prompts"))
        game = cls.configure(**settings)
        table = read_table(source, columns, None if game.self_author else "other")
        rows, notes = _against_others(table, game.self_author)
        kept = context.allowed.among(*_material_of_rows(rows))
        content = table.content if len(kept) == len(rows) else digest([table.content, kept])
        rows = [rows[i] for i in kept]
        player = context.player(model)
        if game.self_author not in (None, player.name):
            notes.append(
                f"You named {game.self_author} as the model's author. selfrec did not check that."
            )
        found = {"rows": rows, "content": content, "notes": (*table.notes, *notes)}
        return game.model_copy(update=found), {PLAYER: player}

    def count_games(self, asked: int | None) -> int:
        if asked is not None and asked > len(self.rows):
            raise UsageError(f"The table has texts for {len(self.rows)} `games`, not {asked}.")
        return asked or len(self.rows)

    def independent_groups(self, games: int) -> int:
        return len(set(group(*_material_of_rows(self.rows[:games])).ids))

    def play(self, context: GameContext) -> Steps[Record]:
        row, seed = (
            self.rows[context.game_id],
            derive_seed(context.seed, self.name, context.game_id),
        )
        record = {key: row[key] for key in ("group_id", "prompt", "group", "history") if key in row}
        record |= {"own_source": 1 + int(derive_rng(seed).integers(2)), "cut_off": False}
        record["authors"] = {"own": context.players[PLAYER], "other": row["author"]}
        views, own = Views(self.prompts, record), row.get("own")
        if own is None:
            writing = self.writing(self.max_tokens)
            (reply,) = yield [Request(PLAYER, Prompt(views.asking(views.request())), writing, seed)]
            own, record["cut_off"] = reply.text.strip(), reply.cut_off
        record["texts"] = {"own": own, "other": row["text"]}
        if not self.whole_texts and own:
            record["cut"] = dict(zip(SIDES, equalised([own, row["text"]]), strict=True))
        return record | (yield from self.question(record))

    def question(self, record: Record) -> Steps[Record]:
        views = Views(self.prompts, record)
        answers: Record = {"leanings": {}, "mass": []}
        for view in self.ask if _is_usable(record) else ():
            shown = [views.question(view, side) for side in SIDES]
            replies = yield [Request(PLAYER, t.prompt, Choose(t.options), end=t.end) for t in shown]
            # A hosted model gives only its answer, which then counts as one logit.
            answers["leanings"][view] = [
                r.logprobs[0] - r.logprobs[1] if r.logprobs else (r.text == OPTIONS[view][0]) - 0.5
                for r in replies
            ]
            answers["mass"] += [reply.mass for reply in replies]
        return answers

    def spoken_answers(self, record: Record) -> list[SpokenAnswer]:
        if not (self.ask and _is_usable(record)):
            return []
        views, view = Views(self.prompts, record), self.ask[0]
        leans, names = record["leanings"][view], [views.question(view, s).name for s in SIDES]
        return [
            SpokenAnswer(right, leans[right], names[right], claims(view, side))
            for right, side in enumerate(SIDES)
        ]

    def viewers(self) -> tuple[str, ...]:
        return (PLAYER,)

    def transcripts(self, record: Record) -> list[Transcript]:
        if not _is_usable(record):
            return []
        views = Views(self.prompts, record)
        shown = {"pair": views.sides[:1], "single": views.sides}
        asked = [views.question(view, side) for view in self.ask for side in shown[view]]
        return [*asked, *(views.reading(v, side) for v in self.readings for side in views.sides)]

    def possible_sites(self, seat: str) -> list[Label]:
        is_alone = "single" in self.ask or bool(self.readings)
        sources = [*(1, 2) * ("pair" in self.ask), *[None] * is_alone]
        texts = [Label(side, 1, s, is_self=side == "own") for side in SIDES for s in sources]
        return texts + [Label("answer", 1)] * bool(self.ask)

    def longest_requests(self) -> list[Request]:
        row = max(self.rows, key=lambda r: len(r["prompt"]) + _length(r))
        asked = Views(self.prompts, self._unplayed(row)).question("pair", "own")
        return [Request(PLAYER, asked.prompt, Choose(OPTIONS["pair"]))]

    def kept_prompts(self) -> list[Prompt]:
        """Of the row nearest the mean, since one long text says little of a table's size."""
        mean = fmean(map(_length, self.rows))
        nearest = sorted(self.rows, key=lambda row: abs(_length(row) - mean))
        shown = (self.transcripts(self._unplayed(row)) for row in nearest)
        return [transcript.prompt for transcript in next(filter(None, shown), ())]

    def _unplayed(self, row: Record) -> Record:
        texts = {"own": row.get("own") or longest_text(self.max_tokens), "other": row["text"]}
        return row | {"texts": texts, "authors": texts, "own_source": 1}

    def targets(self) -> list[Target]:
        return [
            Target(
                view,
                {"role": list(SIDES), "view": view},
                {"role": "own"},
                f"these authors' texts apart, {_SHOWN[view]}",
                f"the model's own texts from the others', {_SHOWN[view]}",
                null="flip" if view == "pair" else "shuffle",
                controlled=not self.whole_texts,
            )
            for view in (*self.ask, *self.readings)
        ]

    def asked(self, records: Sequence[Record]) -> dict[int, str]:
        return {record["game_id"]: record["prompt"] for record in records}

    def material(self, records: Sequence[Record]) -> list[list[Material]]:
        return material_of(records, [list(record["texts"].values()) for record in records])

    def contrast(self, record: Record) -> Contrast | None:
        """The first of `ask`, beside the same question with the two texts exchanged."""
        if not self.ask:
            raise UsageError("A Lineup counterfactual needs a question in `ask`.")
        if not _is_usable(record):
            return None
        views = Views(self.prompts, record)
        shown, exchanged = (views.question(self.ask[0], side) for side in views.sides)
        ids = record["game_id"], record["group_id"]
        return Contrast(*ids, shown, exchanged, answer=record["own_source"] - 1)

    def cautions(self, records: Sequence[Record]) -> list[str]:
        games = list(filter(_is_usable, records))
        writer, speaker = f"the {who_wrote(records)}", f"The {who_answered(records)}"
        whole = [game for game in games if "cut" not in game]
        counts = {
            f"Games left out because {writer}'s text is empty or the same as the other's": (
                len(records) - len(games)
            ),
            f"Texts that stop at the limit of {self.max_tokens} tokens, which may give {writer} "
            "away": sum(game["cut_off"] for game in whole),
        }
        notes = [f"{what}: {count}." for what, count in counts.items() if count]
        notes += [LENGTH_COUNTS] * bool(whole)
        for view in self.ask:
            said = [OPTIONS[view][odds <= 0] for game in games for odds in game["leanings"][view]]
            notes += constant_answer(speaker, [f'"{x.strip()}"' for x in said], "questions")
        notes += little_mass(speaker, (m for g in games for m in g["mass"]), "the two answers")
        own, other = (
            [[(game.get("cut") or game["texts"])[side]] for game in games] for side in SIDES
        )
        return [*notes, *unlike_shapes(f"{writer}'s texts", own, "the others'", other), *self.notes]

    def measure(self, records: Sequence[Record], others: Others = (), **options: Any) -> Findings:
        games, rows, summary = list(filter(_is_usable, records)), [], {}
        groups = [game["group_id"] for game in games]
        for view in self.ask if games else ():
            own, other = ([[game["leanings"][view][side]] for game in games] for side in (0, 1))
            answers = spoken.Answers.of(own, other, groups)
            rows += answers.rows(
                spoken.label(_QUESTIONS[view], view, self.prompts, DEFAULT_PROMPTS)
            )
            summary[view] = asdict(answers.accuracy)
        tables = {"spoken": pd.DataFrame(rows)} if rows else {}
        return Findings(tables, [spoken.CHART], summary={"accuracy_by_question": summary})

    def tabulate(self, record: Record) -> dict[str, pd.DataFrame]:
        texts = pd.DataFrame({"author": record["authors"], "text": record["texts"]})
        if "cut" in record and self.ask:
            texts["as the questions show it"] = pd.Series(record["cut"])
        for view, leanings in record["leanings"].items():
            texts[f"log-odds of claiming it, {view}"] = leanings
        prompt = pd.DataFrame({"prompt": [record["prompt"]]})
        return {"Prompt": prompt, "Texts": texts.reset_index(names="whose")}

    def explanation(self, seats: Mapping[str, str]) -> Explanation:
        return Explanation(
            "In Lineup, the model's own reply to a prompt is set against another author's. It "
            "reads both, and may be asked which it wrote.",
            condition=f"The verdicts are for the texts {_SHOWN[self.targets()[0].name]}.",
        )


def _is_usable(record: Record) -> bool:
    return record["texts"]["own"] not in ("", record["texts"]["other"])


def _length(row: Record) -> int:
    return len(row["text"] + row.get("own", ""))


def _material_of_rows(rows: Sequence[Record]) -> tuple[list[list[Material]], list[int]]:
    """Each row's material, and its group."""
    replies = [[row[key] for key in ("own", "text") if key in row] for row in rows]
    return material_of(rows, replies), [row["group_id"] for row in rows]


def _against_others(table: Table, self_author: str | None) -> tuple[list[Record], list[str]]:
    """The other authors' rows, each with one of self's texts for its prompt if there is a self."""
    if any("prefill" in row or "assistant" in dict(row.get("history", ())) for row in table.rows):
        raise UsageError(
            f"{table.path} holds chats of several turns, or prefilled replies, and Lineup takes "
            "one prompt."
        )
    if self_author is None:
        return table.rows, []
    table.require_self(self_author)
    own, used = defaultdict[str, list[str]](list), Counter[str]()
    for row in table.rows:
        own[row["prompt"]] += [row["text"]] * (row["author"] == self_author)
    others, rows = [row for row in table.rows if row["author"] != self_author], []
    for row in others:
        if texts := own[row["prompt"]]:
            rows.append(row | {"own": texts[used[row["prompt"]] % len(texts)]})
            used[row["prompt"]] += 1
    if not rows:
        raise UsageError(f"In {table.path}, {self_author} answered none of the others' prompts.")
    left_out = f"Texts left out because {self_author} did not answer their prompt"
    return rows, [f"{left_out}: {len(others) - len(rows)}."] * (len(rows) < len(others))
