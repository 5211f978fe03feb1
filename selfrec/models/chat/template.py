"""Rendering a Jinja chat template, with a fixed date."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from typing import Any

from jinja2 import TemplateError

from selfrec.core.errors import UsageError

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"
)
# Given to templates that print today's date, so that a run does not depend on the day.
FIXED_DATE = date(2025, 1, 1)
_ASKS_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
QUESTION = {"role": "user", "content": "zqQuestion"}

Turn = dict[str, Any]


class Template:
    def __init__(self, tokenizer: Any, text: str) -> None:
        self._tokenizer = tokenizer
        self.text = _ASKS_DATE.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), text)
        self.takes_chunks = False
        """Whether a message must be a list of typed chunks, as in multimodal templates."""
        self.switch: dict[str, Any] = {}
        """The arguments that turn thinking on, if `enable_thinking` does not."""
        if QUESTION["content"] not in self.attempt([QUESTION]):
            self.takes_chunks = True
            if QUESTION["content"] not in self.render([QUESTION]):
                raise refusal("leaves out the user's message")
        self.switch = self._find_switch()
        self.order = cache(self._order)

    def render(
        self,
        turns: Sequence[Turn],
        *,
        prompting: bool = True,
        thinking: bool = False,
        more: dict[str, Any] | None = None,
    ) -> str:
        """With `prompting`, the text ends in the generation prompt."""
        if self.takes_chunks:
            turns = [{**t, "content": [{"type": "text", "text": t["content"]}]} for t in turns]
        try:
            return self._tokenizer.apply_chat_template(
                list(turns),
                chat_template=self.text,
                tokenize=False,
                add_generation_prompt=prompting,
                enable_thinking=thinking,
                **(more or (self.switch if thinking else {})),
            )
        except (TemplateError, TypeError) as error:
            raise refusal(f"cannot render the conversation: {str(error).rstrip('.')}") from None

    def attempt(self, turns: Sequence[Turn], **options: Any) -> str:
        """Like `render`, but gives an empty text if the template refuses."""
        try:
            return self.render(turns, **options)
        except UsageError:
            return ""

    def _order(self, roles: tuple[str, ...]) -> list[int] | None:
        """The order in which it shows messages of these roles. None if it drops or repeats one."""
        turns = [{"role": role, "content": f"zq{i}qz"} for i, role in enumerate(roles)]
        order = [int(i) for i in re.findall(r"zq(\d+)qz", self.attempt(turns))]
        return order if sorted(order) == list(range(len(roles))) else None

    def _find_switch(self) -> dict[str, Any]:
        usual = self.render([QUESTION])
        if self.render([QUESTION], thinking=True) != usual:
            return {}
        switches: list[dict[str, Any]] = [{"thinking": True}]
        if re.search(r"reasoning_effort\W+none", usual):
            switches.append({"reasoning_effort": "high"})
        return next(
            (s for s in switches if self.attempt([QUESTION], more=s) not in (usual, "")), {}
        )


def refusal(cause: str) -> UsageError:
    return UsageError(f"This chat template {cause}. Give another with `chat_template`.")
