"""In 8 bits: how far later tokens and the batch move a token, and how far the model moves."""

import argparse
from importlib.resources import files
from typing import Any

import torch
import transformers
from torch.nn import functional

import selfrec

PASSAGES, TOKENS, LATER = 8, 200, 91


def load(name: str, threshold: float | None = None) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "eager", "device_map": "cpu"}
    if threshold is not None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=True, llm_int8_threshold=threshold
        )
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def read(network: Any, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The middle layer and the log-probabilities, at the first row's first tokens."""
    output = network(rows, output_hidden_states=True, use_cache=False)
    middle = output.hidden_states[len(output.hidden_states) // 2]
    return middle[0, :TOKENS], output.logits[0, :TOKENS].log_softmax(-1)


def measure(network: Any, passage: torch.Tensor, unquantised: torch.Tensor) -> list[float]:
    expected, log_probs = read(network, passage[:, :TOKENS])
    gaps = [
        ((read(network, rows)[0] - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        for rows in (passage[:, : TOKENS + LATER], passage.reshape(2, TOKENS))
    ]
    kl = functional.kl_div(log_probs, unquantised, reduction="batchmean", log_target=True)
    return [float(value) for value in (*gaps, kl)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    ours = selfrec.load_model(load(name, threshold=6.0))
    text = files("selfrec.games.mirror").joinpath("prompts.toml").read_text()
    ids = torch.tensor(ours.chat.encode_text(text))
    passages = ids.unfold(0, 2 * TOKENS, (len(ids) - 2 * TOKENS) // PASSAGES)[:PASSAGES, None]
    whole = load(name)
    unquantised = [read(whole, passage[:, :TOKENS])[1] for passage in passages]
    networks = {
        "transformers' default": load(name, threshold=6.0),
        "With `llm_int8_threshold=0`": load(name, threshold=0.0),
        "selfrec": ours.bridge.original_model,
    }
    for label, network in networks.items():
        measured = [measure(network, *both) for both in zip(passages, unquantised, strict=True)]
        later, batched, kl = torch.tensor(measured).T
        moved = [f"{gaps.max():.1e} ({(gaps > 1e-4).sum()} passages)" for gaps in (later, batched)]
        print(f"| {label} | {' | '.join(moved)} | {kl.mean():.3f} |")


if __name__ == "__main__":
    main()
