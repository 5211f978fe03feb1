"""`selfrec.contrast`: two prompts of the user's own, to patch between."""

from collections.abc import Sequence
from dataclasses import dataclass

from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.messages import Contrast, Label, Prompt, Transcript, user
from selfrec.core.seeds import derive_seed

LAST = "last"
"""The role of a prompt's last token, where the answer is read."""


@dataclass(frozen=True)
class PromptContrast(Contrast):
    """A contrast from no game. It has no spans, so it is lined up token by token.

    A prompt with no messages is bare text, which stands in its `reply`.
    """


@checked
def contrast(
    original: str,
    counterfactual: str,
    options: str | Sequence[str] = (),
    *,
    chat: bool = False,
    reply: str = "",
) -> Contrast:
    """A pair of prompts for `selfrec.patch`. All is taken as written, control tokens too.

    Args:
        original: The prompt on which the model does what you are studying.
        counterfactual: A prompt that differs from it in the one thing that matters.
        options: Two continuations, such as `(" Mary", " John")`, of which the first is right for
            the original. Their logit difference is the metric. With one, its log-probability is.
            With none, give `patch` a `metric`.
        chat: Show each prompt as a user's message, in the model's chat template. Otherwise it is
            the whole text, after the start token if the tokenizer adds one.
        reply: With `chat`, the words that open the model's reply, before the options.
    """
    choices = (options,) if isinstance(options, str) else tuple(options or ())
    if len(choices) > 2 or not all(isinstance(choice, str) and choice for choice in choices):
        raise UsageError(f"`options` takes one text or two, not {options!r:.60}.")
    if len(set(choices)) < len(choices):
        raise UsageError("The two options are the same, so their logit difference is always 0.")
    if not (original and counterfactual):
        raise UsageError("A contrast needs both an `original` and a `counterfactual` prompt.")
    if reply and not chat:
        raise UsageError("`reply` needs `chat=True`. Without it, put those words in the prompts.")

    def transcript(name: str, text: str) -> Transcript:
        asked = Prompt((user(text),), (reply,) if reply else ())
        return Transcript(name, "", asked if chat else Prompt((), (text,)), choices, Label(LAST, 0))

    # A pair that is repeated or turned round is no new evidence, so it falls in the same group.
    group = derive_seed(sorted([original, counterfactual]))
    sides = transcript("original", original), transcript("counterfactual", counterfactual)
    return PromptContrast(group, group, *sides, answer=0)
