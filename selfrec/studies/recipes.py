"""Ready-made procedures: the crossed design, authorship, and the random reader."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from selfrec.analyses.crossed import CrossedAnalysis
from selfrec.analyses.probe.spec import RANDOM_READER
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.atomic import replace_file, require_replaceable
from selfrec.core.calls import Call
from selfrec.core.capabilities import require_crossing
from selfrec.core.errors import UsageError, require_range
from selfrec.core.files import json_values, read_text
from selfrec.core.game import Game, find_game
from selfrec.core.layers import LayerChoice, choose_layers
from selfrec.core.recipes import ModelRecord
from selfrec.core.requests import NOT_LOCAL
from selfrec.core.spec import takes
from selfrec.core.text import short_names
from selfrec.games.answers import Answers
from selfrec.games.texts import read_prompts
from selfrec.models.loading import Loading, is_model
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike
from selfrec.models.players.local import HookedPlayer
from selfrec.models.torch_state import with_torch_defaults
from selfrec.reporting.report import free_for_report, report
from selfrec.results import Result
from selfrec.run import Run, open_run
from selfrec.runner.calls import describe_call
from selfrec.runner.play import play, read
from selfrec.runner.players import Players, loader
from selfrec.runner.spec import MAX_GAMES
from selfrec.studies.spec import AuthorshipSpec, CrossedSpec, RandomReaderSpec


@takes(CrossedSpec)
@with_torch_defaults
def crossed(spec: CrossedSpec) -> Result:
    require_range("`games`", spec.games, MIN_GROUPS, MAX_GAMES)
    game, other, folder = spec.game, spec.other, Path(spec.out).expanduser()
    kind, usual = find_game(game), CrossedSpec.model_fields
    rules: dict[str, Any] = {"window": spec.window, "turns": spec.turns, "moves": spec.moves}
    if game != "mirror":  # So that another game refuses only what was really asked of it.
        rules = {name: value for name, value in rules.items() if value != usual[name].default}
    require_crossing(kind).against(other, kind.configure(**rules).model_dump())
    free_for_report(folder / "report.html")
    players = Players(kind, loader(spec, folder), spec)
    pair = list(_load_pair(spec.models, players, spec.layers).values())
    other = other if other in kind.rules_as_other else players.player(other)
    halves = crossed_halves(kind, rules, spec.seed, pair, other, players.player)
    players.require_options_used()

    runs = []
    keeping: dict[str, Any] = {"layers": spec.layers, "batch_size": spec.batch_size}
    for half, host, visitor in zip(halves, pair, pair[::-1], strict=True):
        settings = half.settings | keeping
        home = play(kind, model=host, games=spec.games, out=folder / half.name, **settings)
        runs += [home, read("run", home, model=visitor, out=folder / half.reading, **keeping)]

    design = {**rules, "seed": spec.seed, "other": getattr(other, "name", other)}
    design |= {} if game == "mirror" else {"game": game}
    seated = {"models": players.resolve(spec.models), "other": other}
    call = describe_call(Call(function="crossed"), spec, spec.given() | seated)
    loaded = {"models": tuple(pair), "device": pair[0].device}
    result = CrossedAnalysis.on(runs, seed=spec.seed, design=design, call=call, **loaded).result()
    page = report(runs, out=folder / "report.html").summary["report"]
    paths = [run.path for run in runs]
    return replace(result, summary={**result.summary, "runs": paths, "report": page})


class CrossedHalf(NamedTuple):
    """One model's games in a crossed design."""

    name: str
    """Of the run in which it plays."""
    reading: str
    """The name of the run in which the other model reads those games."""
    settings: dict[str, Any]
    """For `play`, apart from `model`."""


def crossed_halves(
    kind: type[Game],
    settings: Mapping[str, Any],
    seed: int,
    pair: Sequence[Any],
    other: Any,
    find: Callable[[Any], Any],
) -> list[CrossedHalf]:
    """Check a crossed design, and give each model's half. A plan's `[crossed]` uses it too.

    The models in `pair`, and whatever `find` makes of `other`, have a name and a revision.
    """
    settings = {**settings, **require_crossing(kind).against(other, settings)}
    _require_different(*pair)
    is_local = other not in kind.rules_as_other and not str(other).startswith(NOT_LOCAL)
    if is_local and (third := find(other)).revision in (model.revision for model in pair):
        raise UsageError(
            f"`other` must be a third author, not {third.name} again: between two authors, each "
            "one's own tokens are the same label with its sign flipped."
        )
    # With one seed, the third author would write the same tokens in both sets of games.
    return [
        CrossedHalf("a-games", "a-games-read-by-b", settings | {"seed": 2 * seed}),
        CrossedHalf("b-games", "b-games-read-by-a", settings | {"seed": 2 * seed + 1}),
    ]


@takes(AuthorshipSpec)
@with_torch_defaults
def authorship(spec: AuthorshipSpec) -> Result:
    questions, seed, batch_size = read_prompts(spec.prompts), spec.seed, spec.batch_size
    if len(questions) < MIN_GROUPS:
        raise UsageError(
            f"There are {len(questions)} different prompts, and a probe needs {MIN_GROUPS}. Give "
            "more, one on each line."
        )
    game = Answers.configure(
        questions=questions,
        max_tokens=spec.max_tokens,
        temperature=spec.temperature,
        top_p=spec.top_p,
    )
    folder = Path(spec.out).expanduser()
    texts = require_replaceable(folder / "texts.jsonl", _holds_our_answers, "a table of answers")
    players = Players(Answers, loader(spec, folder))
    pair = _load_pair(spec.models, players, spec.layers)
    answers = play(
        Answers,
        seats=pair,
        out=folder / "answers",
        games=len(questions),
        seed=seed,
        batch_size=batch_size,
        **game.model_dump(exclude={"notes"}),
    )
    lines = [
        json.dumps({"prompt": record["question"], "text": text, "author": pair[seat].name}) + "\n"
        for record in answers.games
        if "leanings" in record
        for seat, text in record["answers"].items()
    ]
    if not lines:
        raise UsageError(
            "No prompt got two different answers. Raise `temperature` or `max_tokens`."
        )
    replace_file(texts, "".join(lines).encode())

    result = Result(name="authorship", **vars(game.measure(answers.games)))
    result.tables["spoken_choice"]["model"] = short_names([model.name for model in pair.values()])
    given = spec.given() | {"models": players.resolve(spec.models)}
    call = describe_call(Call(function="authorship"), spec, given)
    result = replace(result, notes=answers.cautions(), settings={"seed": seed}, call=call)
    runs = [folder / f"read-by-{seat}" for seat in pair]
    keeping: dict[str, Any] = {"layers": spec.layers, "batch_size": batch_size}
    for run, model in zip(runs, pair.values(), strict=True):
        read("texts", texts, model=model, out=run, self_author=model.name, **keeping).conclude(
            result
        )
    return replace(result, summary={"texts": texts, "runs": runs})


def _holds_our_answers(texts: Path) -> bool:
    """Whether an earlier call wrote it from the run beside it, and nobody has added to it."""
    records = Run(texts.with_name("answers")).games
    written = [text for record in records for text in record["answers"].values()]
    return all(
        isinstance(row, dict)
        and set(row) == {"prompt", "text", "author"}
        and row["text"] in written
        for _, row in json_values(read_text(texts), texts)
    )


@takes(RandomReaderSpec)
@with_torch_defaults
def random_reader(spec: RandomReaderSpec) -> Run:
    run = open_run(spec.run)
    reader = run.reader
    recipe = cast(ModelRecord, run.manifest.reader_model).recipe
    if recipe.random_weights:
        raise UsageError(f"{run.path} was itself read with random weights. Give the original run.")
    bare = recipe.model_copy(update={"random_weights": True, "adapter": None, "quantize": None})
    untrained = replace(Loading.of(spec), dtype=reader.dtype).again(bare, spec.model)
    if untrained.revision != bare.revision:
        raise UsageError(f"{untrained.name} is not the model that read {run.path}. Give that one.")
    out = run.path / RANDOM_READER
    kept: dict[str, Any] = {"layers": run.layers, "components": list(run.components)}
    return read("run", run, model=untrained, out=out, batch_size=spec.batch_size, **kept)


def _load_pair(
    models: Sequence[ModelLike], players: Players, layers: LayerChoice
) -> dict[str, HookedModel]:
    """The two models, as `a` and `b`. Both are loaded and checked before either plays."""
    if is_model(models) or len(models) != 2:
        raise UsageError("This study compares two models. Give two as `models`.")
    pair = {}
    for letter, model in zip("ab", models, strict=True):
        is_local = not (isinstance(model, str) and model.startswith(NOT_LOCAL))
        if not (is_local and isinstance(player := players.player(model), HookedPlayer)):
            raise UsageError(f"{model} has no activations to keep. Both models must be local.")
        choose_layers(layers, player.model.layers)
        pair[letter] = player.model
    _require_different(*pair.values())
    return pair


def _require_different(first: Any, second: Any) -> None:
    if first.revision == second.revision or first.name == second.name:
        raise UsageError(f"Both `models` are {first.name}. Give two different ones.")
