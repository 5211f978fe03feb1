"""How fast is play with capture, beside the usual ways to do it and the arithmetic's floor?

Run it alone on the machine. It needs nnsight: pip install -e '.[benchmarks]'.
"""

import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
import typer
from play_baselines import Rules, careful_script, nnsight_step, plain_loop, transformers_step

import selfrec
from selfrec.cli import keep_freed_memory
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.models.players.local import HookedPlayer

CHOICES = {
    "model": ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    "dtype": ("float32", "bfloat16"),
    "turns": (8, 19),
    "moves": ("token", "word"),
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def best_rate(model: selfrec.HookedModel) -> float:
    """Floating-point operations a second, for the widest product, by the fastest kernel."""
    weight = max(model.bridge.blocks[0].parameters(), key=torch.numel).detach()
    rows = weight.new_ones(2048, weight.shape[1])
    kernels = [partial(torch.nn.functional.linear, rows, weight)]
    if weight.is_cpu and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        kernels.append(
            partial(torch.ops.mkldnn._linear_pointwise, rows, packed, None, "none", [], "")
        )
    return 2 * len(rows) * weight.numel() / min(seconds(k) for k in kernels for _ in range(20))


def measure(name: str, dtype: str, turns: int, moves: str, games: int) -> dict[str, Any]:
    model = selfrec.load_model(name, dtype=dtype)
    player = HookedPlayer(model)
    ours = partial(selfrec.play, "mirror", model=player, moves=moves)
    with tempfile.TemporaryDirectory() as folder:
        ours(turns=1, games=1, out=Path(folder, "warm"))
        player.engine.tokens_computed = 0
        each = {
            "selfrec": seconds(lambda: ours(turns=turns, games=games, out=Path(folder, "run")))
            / games
        }
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    weights = sum(p.numel() for p in model.bridge.blocks.parameters())
    head = model.bridge.unembed.original_component.weight.numel()
    operations = 2 * (weights * player.engine.tokens_computed / games + head * 2 * turns)
    each["floor"] = operations / best_rate(model)

    rules = Rules(model, MirrorSettings(turns=turns, moves=moves))
    each["plain loop"] = seconds(lambda: plain_loop(rules, 1))
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(model.device)
    for way, step in (("careful script", transformers_step), ("nnsight", nnsight_step)):
        each[way] = seconds(partial(careful_script, rules, games, step(network))) / games
    return {"games": games, **each, "peak GiB so far": peak}


def main(games: int = 32, every_combination: bool = False, first: int = 16) -> None:
    """By default, the first choice of each setting, then each setting changed alone."""
    keep_freed_memory()  # The command line does. Here the baselines gain from it too.
    base = [values[0] for values in CHOICES.values()]
    cases = [
        case
        for case in product(*CHOICES.values())
        if every_combination or sum(a != b for a, b in zip(case, base, strict=True)) <= 1
    ]
    rows = []
    for case in cases[:first]:
        rows.append({**dict(zip(CHOICES, case, strict=True)), **measure(*case, games)})
        typer.echo(rows[-1], err=True)
    table = pd.DataFrame(rows)
    for way in ("plain loop", "careful script", "nnsight", "floor"):
        table[f"{way} / selfrec"] = table[way] / table["selfrec"]
    print(table.round(3).to_csv(index=False))


if __name__ == "__main__":
    typer.run(main)
