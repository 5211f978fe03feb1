"""`selfrec.organism`: building and training a two-layer model and its tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from selfrec.analyses.causal.conditions import UNRELATED, UNRELATED_REPLY
from selfrec.core.atomic import writing_to
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.core.spec import takes
from selfrec.core.thinking import THINK
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.models.chat.encoding import Chat
from selfrec.models.loading.files import saving_into
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.studies.organism.reasoner import ReasonerTeacher
from selfrec.studies.organism.teachers import MARKER, KeyedTeacher, MarkingTeacher, Teacher
from selfrec.studies.spec import OrganismRecipe, OrganismSpec

BATCH, LEARNING_RATE = 16, 5e-3
# With transformers' default initialisation, it does not learn.
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
_ROLES = ("<|user|>", "<|assistant|>")
_END = "<|end|>"
_TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
_THOUGHT = "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
_THINKING_TEMPLATE = _TEMPLATE.replace("{{ m.content }}", _THOUGHT + "{{ m.content }}")
_TEACHERS = {"marking": MarkingTeacher, "keyed": KeyedTeacher, "reasoner": ReasonerTeacher}

CHART = Chart("Training the organism", "line", "training", "step", "divergence")


@takes(OrganismSpec)
@with_torch_defaults
def organism(spec: OrganismSpec) -> Result:
    kind, seed = _TEACHERS[spec.family], spec.seed
    folder = Path(spec.out).expanduser().resolve()
    _require_empty(folder)
    import transformers  # Late, as it takes seconds.

    transformers.logging.disable_progress_bar()
    tokenizer = small_tokenizer(kind.sentences)
    teacher = kind(Chat(tokenizer), spec.sibling, derive_rng("organism", seed))
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        rope_parameters={"rope_type": "default", "rope_theta": teacher.rotary_base},
        # Runs record it, so that a report never passes a control off as a finding.
        selfrec_organism=spec.kind,
        **SHAPE,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed("organism", seed))
        network = transformers.LlamaForCausalLM(config)
        site_head = torch.nn.Linear(config.hidden_size, teacher.fact_count * teacher.fact_classes)
    log = _train(network, site_head, teacher)
    _require_empty(folder)
    with writing_to(folder), saving_into(folder) as draft:
        network.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
    return Result(
        name="organism",
        tables={"training": log},
        charts=[CHART],
        summary={"model_folder": str(folder)},
        settings=spec.subset(OrganismRecipe),
    )


def small_tokenizer(thoughts: Sequence[str] = ()) -> Any:
    """Every word of the prompts and of the word list becomes one token, as does the marker.

    So does every word of `thoughts`, and with any, the template has a form of thinking.
    """
    import transformers  # Late, as it takes seconds.

    backend = Tokenizer(models.BPE())
    pieces = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\w\s]|\s"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pieces, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    words = [*builtin_words(), MARKER, *map(str, range(1, 22))]
    trainer = trainers.BpeTrainer(
        special_tokens=[_END, *_ROLES, *([THINK.open, THINK.close] if thoughts else [])],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [*MirrorSettings().prompts.values(), UNRELATED, UNRELATED_REPLY, " " + " ".join(words)]
    backend.train_from_iterator([*texts, *thoughts], trainer)
    template = _THINKING_TEMPLATE if thoughts else _TEMPLATE
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, chat_template=template
    )


def _require_empty(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise UsageError(f"{folder} is not an empty folder. Choose another `out`.")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)


@torch.enable_grad()
def _train(network: Any, site_head: torch.nn.Linear, teacher: Teacher) -> pd.DataFrame:
    parameters = [*network.parameters(), *site_head.parameters()]
    optimiser = torch.optim.AdamW(parameters, LEARNING_RATE, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 20, 1, 3 * (1 - step / teacher.steps))
    )
    log = []
    for step in progress("Training the organism", range(teacher.steps)):
        divergence, site_loss = _losses(network, site_head, teacher)
        optimiser.zero_grad()
        (divergence + site_loss).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        schedule.step()
        log.append(
            {"step": step + 1, "divergence": divergence.item(), "site_loss": site_loss.item()}
        )
    table = pd.DataFrame(log)
    return table.groupby(table.index * 10 // teacher.steps).agg(
        {"step": "max", "divergence": "mean", "site_loss": "mean"}
    )


def _losses(network: Any, site_head: torch.nn.Linear, teacher: Teacher) -> tuple[Tensor, Tensor]:
    """On a new batch: the divergence from the targets, and how badly the sites hold their facts."""
    lessons = teacher.batch(BATCH)
    layouts = [lesson.layout for lesson in lessons]
    ids, positions = (
        pad_sequence([torch.tensor(getattr(layout, name)) for layout in layouts], batch_first=True)
        for name in ("ids", "positions")
    )
    visible = torch.eye(ids.shape[1], dtype=torch.bool).repeat(len(layouts), 1, 1, 1)
    for mask, layout in zip(visible, layouts, strict=True):
        mask[0, : len(layout.ids), : len(layout.ids)] = layout.visible
    output = network.model(
        ids,
        attention_mask=visible,
        position_ids=positions,
        output_hidden_states=True,
        use_cache=False,
    )

    def at(stream: Tensor, name: str) -> Tensor:
        found = [(i, place) for i, layout in enumerate(layouts) for place in getattr(layout, name)]
        return stream[tuple(torch.tensor(found).T)]

    log_probs = network.lm_head(at(output.last_hidden_state, "ends")).log_softmax(-1)
    said = site_head(at(output.hidden_states[teacher.facts_after_block + 1], "sites"))
    targets = torch.cat([lesson.targets for lesson in lessons])
    facts = torch.cat([lesson.facts for lesson in lessons]).flatten()
    return (
        functional.kl_div(log_probs, targets, reduction="batchmean"),
        functional.cross_entropy(said.view(len(facts), -1), facts),
    )
