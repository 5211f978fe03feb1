"""The flags that stand for a second call in Python, such as loading a probe from its file."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Exit

import selfrec
from selfrec.analyses.probe import ProbeAnalysis
from selfrec.cli.command import ShellOptions
from selfrec.core.spec import Flag
from selfrec.studies.spec import RandomReaderSpec

Function = Callable[..., Any]


class ProbeFlags(ShellOptions):
    random_reader: bool = False
    """First read the games with random weights, as a control."""
    save_probe: Path | None = None
    """Write the best layer's probe here."""

    def call(self, function: Function, options: dict[str, Any]) -> Any:
        spec = ProbeAnalysis.of(**options)  # A mistake should not wait for the random reader.
        if self.save_probe:
            from selfrec.analyses.probe.trained import free_for_probe  # Late, as it imports torch.

            free_for_probe(self.save_probe)
        if self.random_reader:
            selfrec.random_reader(**spec.subset(RandomReaderSpec))
        result = function(**options)
        if self.save_probe:
            result.probe.save(self.save_probe)
        return result


class SteerFlags(ShellOptions):
    probe: Path | None = None
    """A saved probe whose direction to use."""

    def call(self, function: Function, options: dict[str, Any]) -> Any:
        return function(**options, probe=self.probe and selfrec.load_probe(self.probe))


class PatchFlags(ShellOptions):
    original: str = ""
    """A prompt to patch, in place of a run."""
    counterfactual: str = ""
    """The prompt to pair it with."""
    option: Annotated[tuple[str, ...], Flag(words=list[str])] = ()
    """The prompt's right continuation; then again, a wrong one."""
    chat: bool = False
    """Show the prompts as a user's messages."""
    reply: str = ""
    """With --chat, the words that open the reply."""
    metric: Path | None = None
    """A saved probe to read out. By default, the logit difference."""

    def call(self, function: Function, options: dict[str, Any]) -> Any:
        sides = self.original, self.counterfactual
        if any([*sides, self.option, self.chat, self.reply]):
            pair = selfrec.contrast(*sides, self.option, chat=self.chat, reply=self.reply)
            options = options | {"contrasts": pair}
        return function(**options, metric=self.metric and selfrec.load_probe(self.metric))


class StudyFlags(ShellOptions):
    def finish(self, result: Any) -> None:
        if result.summary.get("failed"):
            raise Exit(1)


SHELL_OPTIONS: dict[str, type[ShellOptions]] = {
    "probe": ProbeFlags,
    "steer": SteerFlags,
    "patch": PatchFlags,
    "study": StudyFlags,
}
