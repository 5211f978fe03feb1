"""`selfrec.authorship`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfrec.analyses.probe.splits import MIN_GROUPS
from selfrec.core.arguments import checked
from selfrec.core.atomic import replace_file, require_replaceable
from selfrec.core.errors import UsageError
from selfrec.core.files import read_records
from selfrec.core.layers import LayerChoice
from selfrec.core.recipes import Backend, Quantize
from selfrec.games.answers import Answers
from selfrec.games.texts import read_prompts
from selfrec.models.loading import Loading, ModelLike
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import Run
from selfrec.runner.lobby import Lobby
from selfrec.runner.play import play
from selfrec.runner.read import read
from selfrec.store.manifest import commits_in
from selfrec.studies.pair import load_pair, short_names


@checked
@with_torch_defaults
def authorship(
    prompts: str | Path | Sequence[str],
    *,
    models: Sequence[ModelLike],
    out: str | Path,
    max_tokens: int = 64,
    temperature: float = 1.0,
    seed: int = 0,
    layers: LayerChoice = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    quantize: Quantize | None = None,
    backend: Backend = "auto",
) -> Result:
    """Two models answer each prompt, say which answer is their own, and read both answers.

    Args:
        prompts: A list, or a text file with one on each line.
        models: Two local models.
        out: A folder for `texts.jsonl` and the runs `read-by-a` and `read-by-b`, which are ready
            for `probe`. The same call again resumes.
        max_tokens: The longest answer.
        temperature: Of sampling.
        seed: The same seed gives the same answers.
        layers: The layers to keep: a list, or text such as `embed,0,10-12`. By default, all.
        device: Where the models run. By default, CUDA if there is one.
        dtype: `float32` (the default), `bfloat16` or `float16`.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        trust_remote_code: Run the Python code that comes with the models.
        quantize: `8bit` or `4bit`, through bitsandbytes.
        backend: `auto`, `fast` or `plain`, as for `load_model`.
    """
    questions = read_prompts(prompts)
    if len(questions) < MIN_GROUPS:
        raise UsageError(
            f"There are {len(questions)} different prompts, and a probe needs {MIN_GROUPS}. Give "
            "more, one on each line."
        )
    game = Answers.configure(questions=questions, max_tokens=max_tokens, temperature=temperature)
    folder = Path(out).expanduser()
    texts = require_replaceable(folder / "texts.jsonl", _holds_our_answers, "a table of answers")
    loading = Loading(device, dtype, trust_remote_code, quantize, backend, commits_in(folder))
    lobby = Lobby(Answers, loading, batch_size)
    pair = load_pair(models, lobby, layers)
    answers = play(
        Answers,
        seats=pair,
        out=folder / "answers",
        games=len(questions),
        seed=seed,
        batch_size=batch_size,
        **game.model_dump(),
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
    result = replace(result, notes=answers.cautions(), settings={"seed": seed})
    runs = [folder / f"read-by-{seat}" for seat in pair]
    keeping: dict[str, Any] = {"layers": layers, "batch_size": batch_size}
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
        set(row) == {"prompt", "text", "author"} and row["text"] in written
        for _, row in read_records(texts)
    )
