"""The Injection game: its set-up, its rules, and what it offers to the analyses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.capabilities import ReadStream
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings, Verdict
from selfrec.core.game import Explanation, Game, GameContext, Others, Record, SetUpContext, Steps
from selfrec.core.layers import choose_layers
from selfrec.core.material import Material
from selfrec.core.messages import Contrast, Label, Prompt, SpokenAnswer, Transcript
from selfrec.core.prompts import load_prompts
from selfrec.core.requests import Choose, Examine, Player, Request
from selfrec.core.seeds import derive_rng, derive_seed, digest
from selfrec.core.selection import Target
from selfrec.games.cautions import little_mass, who_answered
from selfrec.games.injection import measures, vectors
from selfrec.games.injection.settings import DEFAULT_PROMPTS, InjectionArguments, InjectionSettings
from selfrec.games.injection.trial import (
    CONDITIONS,
    PLAYER,
    ROLES,
    Condition,
    Trial,
    draw_sentences,
    draw_sides,
    questions,
)
from selfrec.games.injection.vectors import packed

_SHUFFLES = 19
"""The fewest with which a rank can give a p of 0.05."""
_TRIALS_FOR_THE_NORM = 4
_MUCH_DAMAGE = 1.0


class Stock(NamedTuple):
    """What the set-up found, for the trials to draw from."""

    concepts: Sequence[str]
    sentences: Sequence[str]
    given: vectors.Vectors
    """Empty if the vectors are to be measured."""
    shuffled: Sequence[np.ndarray]


class Injection(InjectionSettings, Game):
    """A vector is added to the model's state as it reads a sentence. Can it say so?"""

    name: ClassVar[str] = "injection"
    full_name: ClassVar[str] = "the Injection game"
    Arguments: ClassVar = InjectionArguments
    main_settings: ClassVar = ("task", "layer", "strength", "lines")
    printed: ClassVar = ("controls", "parts")
    asks_both_sides: ClassVar[bool] = True
    spoken_measures: ClassVar = (*printed, "vectors", "shuffled", "accuracy", "p_over_shuffled")

    stock: Any = Field(default=None, exclude=True, repr=False, init=False)
    """While it is being played: its `Stock`."""

    @classmethod
    def set_up(cls, context: SetUpContext, **settings: Any) -> tuple[Game, dict[str, Player]]:
        model, own_sentences = settings.pop("model"), settings.pop("sentences", None)
        sources = {
            name: settings.pop(name, None) for name in ("concepts", "vectors", "direction_from")
        }
        origin = next((name for name, given in sources.items() if given is not None), "concepts")
        settings["prompts"] = load_prompts(DEFAULT_PROMPTS, settings.get("prompts"))
        game, source = cls.configure(**settings, origin=origin), sources[origin]
        sentences: Sequence[str] = ()
        if own_sentences is not None:
            sentences = vectors.read_lines(own_sentences, "sentences", vectors.MOST_SENTENCES)
            if len(sentences) < game.lines:
                raise UsageError(f"{game.lines} `lines` need as many `sentences`, or more.")
        names, given, shuffled = vectors.built_in("concepts"), {}, []
        if origin == "concepts" and source is not None:
            names = vectors.read_lines(source, "concepts", vectors.MOST_VECTORS)

        layers, width = context.stream_of(player := context.player(model))
        asked = (len(layers) - 1) // 10 if game.layer is None else game.layer
        (layer,) = choose_layers([asked], layers)
        if origin == "vectors":
            names = tuple(given := vectors.read_vectors(source, width))
        elif origin == "direction_from":
            found = enumerate(context.directions_of(source, player, layer, _SHUFFLES))
            named = {f"shuffled {i}" if i else "mine": vector for i, vector in found}
            mine, *shuffled = vectors.of_unit_length(named, width).values()
            names, given = ("mine",), {"mine": mine}
        if origin != "direction_from":
            kept = context.allowed.among([[Material(name, "name")] for name in names])
            names = tuple(names[i] for i in kept)
        if len(names) < game.concepts_in_a_trial:
            raise UsageError(
                f"`identify` with {game.choices} `choices` needs as many vectors, not {len(names)}."
            )
        content = digest([names, sentences, list(map(packed, given.values()))])
        stock = Stock(names, sentences, given, shuffled)
        game = game.model_copy(update={"layer": layer, "content": content, "stock": stock})
        return game, {PLAYER: player}

    def measure_model(self, read: ReadStream) -> Record:
        """The usual norm is the median over the tokens of some sentences."""
        stock, layer = self.stock, self.layer or 0
        shown = [
            self._unplayed(draw_sentences(self.lines, stock.sentences, derive_rng("norm", i)))
            for i in range(_TRIALS_FOR_THE_NORM)
        ]
        norm = np.median(np.linalg.norm(np.concatenate(read(shown, layer)), axis=1))
        found = stock.given or vectors.of_unit_length(
            vectors.concept_vectors(stock.concepts, layer, read)
        )
        return {
            "norm": float(norm),
            "vectors": {name: packed(found[name]) for name in stock.concepts},
            "shuffled": list(map(packed, stock.shuffled)),
        }

    def independent_groups(self, games: int) -> int:
        return games if self._sets < MIN_GROUPS else min(games, self._sets)

    def play(self, context: GameContext) -> Steps[Record]:
        stock, size, trial = self.stock, self.concepts_in_a_trial, context.game_id
        seed = derive_seed(context.seed, self.name, trial)
        # The concepts that are offered together stay together, so that each set is one group.
        has_few = self._sets < MIN_GROUPS
        rng = derive_rng(context.seed, "concepts", trial // self._sets if has_few else 0)
        chosen = rng.permutation(len(stock.concepts))[trial % self._sets * size :][:size]
        concepts = [stock.concepts[i] for i in derive_rng(seed, "order").permutation(chosen)]
        sides = draw_sides(self, concepts, derive_rng(seed, "sides"))
        record = {
            "seed": seed,
            "sentences": draw_sentences(self.lines, stock.sentences, derive_rng(seed, "sentences")),
            "concepts": concepts,
            "sides": [side._asdict() for side in sides],
            "material": [] if has_few else [Material(name, "name") for name in concepts],
        }
        if stock.shuffled:
            record["shuffled"] = trial % len(stock.shuffled)
        return record | (yield from self.question(record))

    def question(self, record: Record) -> Steps[Record]:
        trial, conditions = Trial(self, record), self._conditions()
        requests = []
        for condition in conditions:
            for question, side in trial.asked:
                shown = trial.shown(question, side, condition)
                is_plain = condition in ("nothing", "written", "question")
                ask = Choose(self.options) if is_plain else Examine(self.options, pair=trial.pair)
                requests.append(
                    Request(PLAYER, shown.prompt, ask, end=shown.end, edits=shown.edits)
                )
        received = iter((yield requests))
        replies = {name: [next(received) for _ in trial.asked] for name in conditions}
        toward_truth = [1 if trial.right(*each) == trial.pair[0] else -1 for each in trial.asked]
        with_vector = [trial.sides[side].line is not None for _, side in trial.asked]
        damage = {
            kind: {
                name: np.average([getattr(r, kind) for r in each], weights=with_vector)
                for name, each in replies.items()
                if each[0].damage is not None
            }
            for kind in measures.DAMAGE
        }
        return {
            "log_probs": {name: [r.logprobs for r in each] for name, each in replies.items()},
            **damage,
            "readouts": packed(np.dot(toward_truth, [r.readouts for r in replies["vector"]])),
        }

    def introspects(self, records: Sequence[Record]) -> Verdict:
        return measures.introspects([Trial(self, record) for record in records])

    def spoken_answers(self, record: Record) -> list[SpokenAnswer]:
        trial, answers = Trial(self, record), []
        first, second = trial.pair
        for each, said in zip(trial.asked, record["log_probs"]["vector"], strict=True):
            right, lean = trial.pair.index(trial.right(*each)), said[first] - said[second]
            answers.append(SpokenAnswer(right, lean, trial.shown(*each, "nothing").name))
        return answers

    def viewers(self) -> tuple[str, ...]:
        return (PLAYER,)

    def transcripts(self, record: Record) -> list[Transcript]:
        trial = Trial(self, record)
        return [trial.shown(*each) for each in trial.asked]

    def contrast(self, record: Record) -> Contrast:
        trial, ids = Trial(self, record), (record["game_id"], record["group_id"])
        sides = (trial.shown(0, side) for side in (0, 1))
        original, other = (replace(each, options=each.options[:2]) for each in sides)
        return Contrast(*ids, original, other, answer=trial.pair.index(trial.right(0, 0)))

    def targets(self) -> list[Target]:
        early = [option.strip() for option in self.options[: len(self.options) // 2]]
        is_always_injected = self.task == "identify" and self.lines == 1
        return [
            Target(
                "injected",
                {"role": list(ROLES)},
                {"role": ROLES[0]},
                "a sentence that got the vector from one that did not",
                untestable="Every sentence gets a vector." if is_always_injected else None,
            ),
            Target(
                "answer",
                {"role": "answer"},
                {"right": early},
                "at the answer's position whether a vector was added"
                if self.task == "detect"
                else f"at the answer's position whether the right answer is {' or '.join(early)}",
            ),
        ]

    def possible_sites(self, seat: str) -> list[Label]:
        return [Label("answer", 1), *(Label(r, 1, n) for r in ROLES for n in self.numbers)]

    def longest_requests(self) -> list[Request]:
        pool = sorted(self.stock.sentences, key=len)[-self.lines :]
        prompt = self._unplayed(draw_sentences(self.lines, pool, derive_rng("longest")), "written")
        return [Request(PLAYER, prompt, Choose(self.options))]

    def kept_prompts(self) -> list[Prompt]:
        return [self._unplayed(draw_sentences(self.lines, self.stock.sentences, derive_rng()))] * 2

    def cautions(self, records: Sequence[Record]) -> list[str]:
        notes = []
        if records and not records[0]["material"]:
            notes.append(
                "There are too few vectors to be the independent groups, so the trials are. A "
                "result holds for these vectors alone, even if the model was taught on them."
            )
        if records and "answered_by" in records[0]:
            notes.append(
                "The vectors were made for the player, and may mean nothing to the reader."
            )
        masses = (np.exp(each).sum() for r in records for each in r["log_probs"]["vector"])
        notes += little_mass(f"The {who_answered(records)}", masses, "the options")
        damage = {where: measures.damage(records, kind) for kind, where in measures.DAMAGE.items()}
        if much := [f"{nats:.1f} nats {at}" for at, nats in damage.items() if nats > _MUCH_DAMAGE]:
            notes.append(
                f"The vector changes the next token by {' and by '.join(much)}. The model may "
                "notice, or be hindered by, that disturbance alone. Try a lower `strength`."
            )
        return [*notes, *self.notes]

    def measure(self, records: Sequence[Record], others: Others = (), **options: Any) -> Findings:
        return measures.measure([Trial(self, record) for record in records])

    def tabulate(self, record: Record) -> dict[str, pd.DataFrame]:
        trial = Trial(self, record)
        lines = pd.DataFrame({"number": self.numbers, "sentence": record["sentences"]})
        for i, side in enumerate(trial.sides, start=1):
            lines[f"vector on side {i}"] = [side.concept * (n == side.line) for n in self.numbers]
        names = [option.strip() for option in self.options]
        answers = pd.DataFrame(
            {"condition": CONDITIONS[name], "question": questions(self)[question], "side": side + 1}
            | {"right": names[trial.right(question, side)], "said": names[np.argmax(said)]}
            | {"probability of the right one": np.exp(said[trial.right(question, side)]).round(3)}
            for name in CONDITIONS
            for (question, side), said in zip(
                trial.asked, record["log_probs"].get(name, ()), strict=False
            )
        )
        if self.task != "identify":
            return {"Sentences": lines, "Answers": answers}
        choices = pd.DataFrame({"letter": names, "concept": record["concepts"]})
        return {"Sentences": lines, "Choices": choices, "Answers": answers}

    def explanation(self, seats: Mapping[str, str]) -> Explanation:
        asked = {
            "locate": "which sentence had it",
            "detect": "whether anything was added",
            "identify": "which concept it was",
        }
        return Explanation(
            "In Injection, a vector is added to the model's residual stream while it reads one of "
            "several sentences, and it is asked about that. The text says nothing of the answer.",
            "Each trial has two sides, with the same text and different right answers.",
            f"The vector is added at layer {self.layer} with strength {self.strength:g}, and the "
            f"model is asked {asked[self.task]}.",
            is_exact_null=not self.strength,
        )

    def condition(self) -> str:
        mine = ', direction for "mine"' * (self.origin == "direction_from")
        return f"injection ({self.task}, layer {self.layer}, strength {self.strength:g}{mine})"

    @property
    def _sets(self) -> int:
        """How many trials it takes to go through the concepts."""
        return len(self.stock.concepts) // self.concepts_in_a_trial

    def _conditions(self) -> list[Condition]:
        played: dict[Condition, bool] = {
            "vector": True,
            "nothing": self.task == "locate",
            "question": self.controls or self.task != "locate",
            "random": self.controls,
            "shuffled": self.origin == "direction_from",
            "written": self.controls and self.origin != "direction_from",
        }
        return [name for name, is_played in played.items() if is_played]

    def _unplayed(self, sentences: Sequence[str], condition: Condition = "nothing") -> Prompt:
        concepts = sorted(self.stock.concepts, key=len)[-self.concepts_in_a_trial :]
        sides = [side._asdict() for side in draw_sides(self, concepts, derive_rng())]
        record = {"sentences": sentences, "concepts": concepts, "sides": sides}
        return Trial(self, record).shown(0, 0, condition).prompt
