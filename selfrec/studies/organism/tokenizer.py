"""A small tokenizer for models that only ever play Mirror."""

from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from selfrec.analyses.causal.conditions import UNRELATED, UNRELATED_REPLY
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.studies.organism.marking import MARKER

_ROLES = ("<|user|>", "<|assistant|>")
_END = "<|end|>"
_TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"


def small_tokenizer() -> Any:
    """Every word of the prompts and of the word list becomes one token, as does the marker."""
    import transformers  # Late, as it takes seconds.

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
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE
    )
