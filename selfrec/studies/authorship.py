"""`selfrec.authorship`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.atomic import replace_file, require_replaceable
from selfrec.core.calls import Call
from selfrec.core.errors import UsageError
from selfrec.core.files import json_values, read_text
from selfrec.core.spec import takes
from selfrec.core.text import short_names
from selfrec.games.answers import Answers
from selfrec.games.texts import read_prompts
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import Run
from selfrec.runner.calls import describe_call
from selfrec.runner.play import play, read
from selfrec.runner.players import Players, loader
from selfrec.studies.pair import load_pair
from selfrec.studies.spec import AuthorshipSpec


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
        questions=questions, max_tokens=spec.max_tokens, temperature=spec.temperature
    )
    folder = Path(spec.out).expanduser()
    texts = require_replaceable(folder / "texts.jsonl", _holds_our_answers, "a table of answers")
    players = Players(Answers, loader(spec, folder))
    pair = load_pair(spec.models, players, spec.layers)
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
