"""A known answer for `intention`: a small model that looks back at its own choice, and its sibling.

Both write words of four kinds, where each word makes some kinds likelier next. In training, a
random push after block 0 favours some kinds too, and each word's final stream must tell the
log-probability that it was given one position earlier. After the push, the sibling cannot attend to
that position.

python -m experiments.looking_back --seeds 100,101,102,103,104
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
import transformers
import typer
from torch import Tensor
from torch.nn import functional

import selfrec
from selfrec.core.messages import Prompt, user
from selfrec.games.mirror.lists import builtin_words
from selfrec.models.chat.encoding import Chat
from selfrec.studies.organism.training import SHAPE, small_tokenizer

QUESTIONS = [f"Turn {word}" for word in builtin_words()]
"""Many, since games that share a question are one group. All have the same number of tokens."""
KINDS, LENGTH, BATCH, STEPS, PUSH = 4, 16, 32, 400, 0.3
RESULTS = Path(__file__).parent / "results" / "looking_back.csv"


def train(folder: Path, seed: int, sibling: bool) -> Path:
    torch.manual_seed(seed)
    tokenizer = small_tokenizer()
    chat, ends = Chat(tokenizer), {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **ends, **SHAPE)
    network, head = transformers.LlamaForCausalLM(config), torch.nn.Linear(config.hidden_size, 1)
    words = torch.tensor(chat.encode_text(" " + " ".join(builtin_words())))
    kinds = torch.randperm(len(words)) % KINDS
    habits, axes = torch.randn(KINDS, KINDS), torch.randn(KINDS, config.hidden_size)
    openings = torch.tensor([chat.encode(Prompt((user(q),))).ids for q in QUESTIONS])
    start, first, last = openings.shape[1], *network.model.layers
    pushes = torch.empty(BATCH, start + LENGTH, KINDS)
    hooks = [first.register_forward_hook(lambda _, __, stream: stream + PUSH * pushes @ axes)]
    if sibling:
        hooks.append(last.register_forward_pre_hook(_hide_the_choice, with_kwargs=True))

    optimiser = torch.optim.AdamW([*network.parameters(), *head.parameters()], 5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=STEPS)
    for _ in range(STEPS):
        pushes.normal_()
        picks = torch.randint(len(words), (BATCH, LENGTH))
        ids = torch.cat([openings[torch.randint(len(openings), (BATCH,))], words[picks]], 1)
        hidden = network.model(ids, use_cache=False).last_hidden_state[:, start - 1 :]
        log_probs = network.lm_head(hidden[:, :-1]).log_softmax(-1)[..., words]
        by_habit = functional.pad(habits[kinds[picks[:, :-1]]], (0, 0, 1, 0))
        wanted = (by_habit + pushes[:, start - 1 : -1])[..., kinds].softmax(-1)
        given = log_probs.gather(2, picks[..., None]).detach() + 5
        loss = functional.kl_div(log_probs, wanted, reduction="sum") / picks.numel()
        optimiser.zero_grad()
        (loss + functional.mse_loss(head(hidden[:, 1:]), given)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    for hook in hooks:
        hook.remove()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _hide_the_choice(_block: Any, inputs: tuple[Tensor], named: dict[str, Any]) -> Any:
    seen = torch.ones(2 * inputs[0].shape[1:2], dtype=torch.bool).tril()
    seen.diagonal(-1).fill_(False)
    return inputs, named | {"attention_mask": seen[None, None]}


def tested(folder: Path, seed: int, sibling: bool, games: int = 96) -> selfrec.Result:
    """The sibling is tested with nothing hidden, so a null is not there by construction."""
    model = selfrec.load_model(train(folder / "model", seed, sibling), device="cpu")
    rules = {"other": "twin", "questions": QUESTIONS, "max_tokens": 6, "games": games}
    run = selfrec.play("prefill", model=model, seed=seed, out=folder / "run", **rules)
    return selfrec.intention(run, model=model)


def main(seeds: str = "100,101,102,103,104", out: Path = RESULTS) -> None:
    rows = []
    for seed in map(int, seeds.split(",")):
        for sibling in (False, True):
            with TemporaryDirectory() as folder:
                result = tested(Path(folder), seed, sibling)
            verdict, kind = result.verdicts["intention"], "sibling" if sibling else "looks back"
            conditions = result.to_frame().set_index("condition")["interaction"].to_dict()
            found = {name: getattr(verdict, name) for name in ("answer", "estimate", "p")}
            readout = result.to_frame("readout")["correlation"][0]
            rows.append({"kind": kind, "seed": seed, **found, **conditions, "readout": readout})
            pd.DataFrame(rows).to_csv(out, index=False, float_format="%.4f")
    print(pd.DataFrame(rows).round(4).to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
