"""How much faster are the exact sweep and attribution than a loop of `run_with_hooks`?

The sweep is every layer by every move and the guess of one 8-turn game, in both directions. The
loop costs the same for every cell, so it is timed on a sample.
"""

import random
import resource
import tempfile
import time

import torch

import selfrec
from selfrec.cli import keep_freed_memory

SAMPLE = 8

keep_freed_memory()
model = selfrec.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
with tempfile.TemporaryDirectory() as folder:
    run = selfrec.play("mirror", model=model, games=1, turns=8, out=folder)
    sweep = {"sites": {"role": ["mirror", "window", "guess"]}, "by": ["role", "turn"]}
    seconds, results = {}, {}
    for method in ("exact", "attribution"):
        start = time.perf_counter()
        results[method] = selfrec.patch(run, method=method, layers="all", model=model, **sweep)
        seconds[method] = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    sites = run.sites[run.sites["transcript_id"] == "0/main"]
    contrast = run.counterfactual(0)

effects = results["exact"].to_frame()
encodings = [model.chat.encode_transcript(t) for t in (contrast.original, contrast.counterfactual)]
original, swapped = (torch.tensor([encoding.ids], device=model.device) for encoding in encodings)
right, wrong = (encodings[0].tails[i][0] for i in (contrast.answer, 1 - contrast.answer))
cells = effects[(effects["direction"] == "into the original") & (effects["layer"] != "embed")]
errors = []
with torch.no_grad():
    clean = model.bridge(original)[0, -1]
    _, cache = model.bridge.run_with_cache(
        swapped, names_filter=lambda n: n.endswith("hook_out") and n.count(".") == 2
    )
    start = time.perf_counter()
    for cell in random.Random(0).sample(cells.to_dict("records"), SAMPLE):
        role, turn = cell["site"].split(", turn ")
        (position,) = sites["position"][(sites["role"] == role) & (sites["turn"] == int(turn))]

        def overwrite(stream: torch.Tensor, hook: object, at: int = position) -> torch.Tensor:
            stream[:, at] = cache[hook.name][:, at]
            return stream

        hooks = [(f"blocks.{cell['layer']}.hook_out", overwrite)]
        change = clean - model.bridge.run_with_hooks(original, fwd_hooks=hooks)[0, -1]
        errors.append(abs(float(change[right] - change[wrong]) / 2 - cell["effect"]))
loop = (time.perf_counter() - start) / SAMPLE * len(effects)

print(f"{len(effects)} patches of {original.shape[1]} tokens. The loop would take {loop:.0f} s.")
for method, taken in seconds.items():
    print(f"{method}: {taken:.1f} s, {loop / taken:.1f} times faster")
print(f"Largest difference from the loop: {max(errors):.1e}. Peak memory: {peak:.1f} GiB.")
print("Attribution against exact:", results["attribution"].summary["agreement"])
