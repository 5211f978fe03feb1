"""`selfrec.organism`."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from selfrec.analysis.causal.trials import UNRELATED, UNRELATED_REPLY
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.models.chat import Chat
from selfrec.results import Result
from selfrec.store.atomic import writing_to
from selfrec.studies.organism.lessons import MARKER, SITE_CLASSES, Lesson, Teacher

STEPS, BATCH, LEARNING_RATE = 300, 16, 5e-3
# With transformers' default initialisation and rotary base, it does not learn.
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_ROLES = ("<|user|>", "<|assistant|>")
_END = "<|end|>"
_TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"

CHART = Chart("Training the organism", "line", "training", "step", "divergence")


def organism(out: str | Path, *, sibling: bool = False, seed: int = 0) -> Result:
    """Train a two-layer model that marks its source and guesses by the mark, and save it in `out`.

    Its `sibling` marks in the same way, but guesses at random.
    """
    folder = Path(out).expanduser()
    if folder.is_file() or any(folder.glob("*")):
        raise UsageError(f"{folder} is not an empty folder. Choose another --out.")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    import transformers  # Late, as it takes seconds.

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(), eos_token=_END, chat_template=_TEMPLATE
    )
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **ids, **_SHAPE)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed("organism", seed))
        network = transformers.LlamaForCausalLM(config)
        site_head = torch.nn.Linear(config.hidden_size, SITE_CLASSES)
    teacher = Teacher(Chat(tokenizer), sibling, derive_rng("organism", seed))
    log = _train(network, site_head, teacher)

    draft = folder.with_name(f".{folder.name}.{uuid4().hex}")
    with writing_to(folder):
        try:
            network.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            draft.replace(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return Result(
        name="organism",
        tables={"training": log},
        charts=[CHART],
        summary={"model_folder": str(folder)},
        settings={"sibling": sibling, "seed": seed},
    )


def _tokenizer() -> Tokenizer:
    """Every word of the prompts and of the word list becomes one token, as does the marker."""
    backend = Tokenizer(models.BPE())
    pieces = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\w\s]|\s"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pieces, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    words = [*builtin_words(), MARKER, *map(str, range(1, 22))]
    trainer = trainers.BpeTrainer(
        special_tokens=[_END, *_ROLES],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [*MirrorSettings().prompts.values(), UNRELATED, UNRELATED_REPLY, " " + " ".join(words)]
    backend.train_from_iterator(texts, trainer)
    return backend


@torch.enable_grad()
def _train(network: Any, site_head: torch.nn.Linear, teacher: Teacher) -> pd.DataFrame:
    parameters = [*network.parameters(), *site_head.parameters()]
    optimiser = torch.optim.AdamW(parameters, LEARNING_RATE, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 20, 1, 3 * (1 - step / STEPS))
    )
    log = []
    for step in progress("Training the organism", range(STEPS)):
        divergence, site_loss = _losses(network, site_head, teacher.batch(BATCH))
        optimiser.zero_grad()
        (divergence + site_loss).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        schedule.step()
        log.append(
            {"step": step + 1, "divergence": divergence.item(), "site_loss": site_loss.item()}
        )
    table = pd.DataFrame(log)
    return table.groupby(table.index * 10 // STEPS).agg(
        {"step": "max", "divergence": "mean", "site_loss": "mean"}
    )


def _losses(
    network: Any, site_head: torch.nn.Linear, lessons: Sequence[Lesson]
) -> tuple[Tensor, Tensor]:
    """The divergence from the targets, and how badly block 0 says where each marker stands.

    The second loss makes it read marks at their sites, where they can be patched and steered.
    """
    ids, positions = (
        pad_sequence([torch.tensor(getattr(lesson, name)) for lesson in lessons], batch_first=True)
        for name in ("ids", "positions")
    )
    visible = torch.eye(ids.shape[1], dtype=torch.bool).repeat(len(lessons), 1, 1, 1)
    for mask, lesson in zip(visible, lessons, strict=True):
        mask[0, : len(lesson.ids), : len(lesson.ids)] = lesson.visible
    output = network.model(
        ids,
        attention_mask=visible,
        position_ids=positions,
        output_hidden_states=True,
        use_cache=False,
    )

    def at(stream: Tensor, name: str) -> tuple[Tensor, list[Any]]:
        found = [(i, *item) for i, x in enumerate(lessons) for item in getattr(x, name).items()]
        rows, columns, wanted = map(list, zip(*found, strict=True))
        return stream[rows, columns], wanted

    hidden, targets = at(output.last_hidden_state, "targets")
    streams, classes = at(output.hidden_states[1], "sites")
    log_probs = network.lm_head(hidden).log_softmax(-1)
    return (
        functional.kl_div(log_probs, torch.stack(targets), reduction="batchmean"),
        functional.cross_entropy(site_head(streams), torch.tensor(classes)),
    )
