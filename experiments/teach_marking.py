"""Can SmolLM2-135M be taught to mark its source and read the mark, and what changes inside?

It is fine-tuned on its own games, in which a marker has been put in place of some of its moves.
Before and after, it plays new games and goes through the same analyses.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
import typer
from tqdm import trange

import selfrec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKER, RATE, TURNS, BATCH = " \u00a9", 0.6, 4, 4
# A short opening halves the cost of a training step.
PROMPTS = {"opening": "One source shows your tokens. Which? You have $turns turns.\n\nTurn 1"}


def game_loss(
    network: Any, run: selfrec.Run, game: int, ids: dict[str, int], rng: Any
) -> torch.Tensor:
    """One pass over a game and its side branches, each of which sees only its own prefix."""
    main = torch.tensor(run.token_ids(f"{game}/main"))
    own = run.sites.query(f"game_id == {game} and role == 'mirror'")
    moves, marked = main[own["position"].tolist()], rng.random(TURNS) < RATE
    main[own["position"][marked].tolist()] = ids["marker"]
    truth = str(run.games[game]["mirror_source"])

    tokens, places, branches, targets = main.tolist(), list(range(len(main))), [], {}
    for name, row in run.transcripts.query(f"game_id == {game}").iterrows():
        kind, _, number = name.partition("/")[2].partition("-")
        turn = int(number or TURNS)
        if number:
            branches.append((row["shared"], len(tokens), len(tokens) + len(row["ids"])))
            tokens += row["ids"].tolist()
            places += range(row["shared"], row["shared"] + len(row["ids"]))
        if kind == "move":
            wanted = [(ids["marker"], RATE), (int(moves[turn - 1]), 1 - RATE)]
        else:
            wanted = (
                [(ids[truth], 1.0)] if marked[:turn].any() else [(ids["1"], 0.5), (ids["2"], 0.5)]
            )
        targets[len(tokens) - 1 if number else len(main) - 1] = wanted
    visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
    for shared, start, stop in branches:
        visible[start:stop, shared:start] = False
    logits = network(
        torch.tensor([tokens]),
        attention_mask=visible[None, None],
        position_ids=torch.tensor([places]),
        logits_to_keep=torch.tensor(list(targets)),
        use_cache=False,
    ).logits[0]
    rows = zip(logits.log_softmax(-1), targets.values(), strict=True)
    return -sum(share * row[token] for row, wanted in rows for token, share in wanted) / len(
        targets
    )


def fine_tune(run: selfrec.Run, steps: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    network.get_input_embeddings().requires_grad_(False)
    (marker,) = tokenizer.encode(MARKER)
    ids = {"marker": marker, **{digit: tokenizer.encode(digit)[0] for digit in "12"}}
    learnt = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(learnt, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-4, steps, pct_start=0.1, cycle_momentum=False
    )
    rng = np.random.default_rng(0)
    for _ in trange(steps, desc="Fine-tuning", mininterval=10):
        for game in rng.choice(run.game_ids, BATCH):
            (game_loss(network, run, game, ids, rng) / BATCH).backward()
        torch.nn.utils.clip_grad_norm_(learnt, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    tokenizer.save_pretrained(folder)
    network.save_pretrained(folder)


def main(steps: int = 60, games: int = 48, out: Path = Path("activations/teach-marking")) -> None:
    rules = {"turns": TURNS, "prompts": PROMPTS}
    if not (out / "model" / "model.safetensors").exists():
        lessons = selfrec.play(
            "mirror", model=MODEL, seed=1, layers="embed", out=out / "lessons", **rules
        )
        fine_tune(lessons, steps, out / "model")

    rows = []
    for name, source in (("before", MODEL), ("after", out / "model")):
        model = selfrec.load_model(source)
        run = selfrec.play("mirror", model=model, games=games, out=out / name, **rules)
        summary = selfrec.behaviour(run).summary
        verdicts = selfrec.probe(run).verdicts | selfrec.steer(run, games=24, model=model).verdicts
        rows += [
            {"model": name, "measure": key, **summary[key]} for key in ("accuracy", "marker_share")
        ]
        rows += [
            {"model": name, "measure": key, **vars(verdict)} for key, verdict in verdicts.items()
        ]
        print(name, verdicts["used"].reason)
    table = pd.DataFrame(rows)[["model", "measure", "answer", "estimate", "low", "high", "n"]]
    print(table.round(3).to_csv(index=False))
    selfrec.report([out / "before", out / "after"], out=out / "report.html")


if __name__ == "__main__":
    typer.run(main)
