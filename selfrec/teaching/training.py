"""The training loop."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from selfrec.core.errors import UsageError
from selfrec.core.lessons import Lesson
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.models.chat.encoding import Chat
from selfrec.teaching.folder import AdapterFolder, Log
from selfrec.teaching.ordinary import Passage
from selfrec.teaching.packing import Example, Tree, encode, pack
from selfrec.teaching.spec import TeachSpec
from selfrec.teaching.student import Student

SECONDS_BETWEEN_SAVES = 30
_WARM_UP = 0.1


def batches(games: Iterable[Sequence[Lesson]], chat: Chat, tokens: int) -> Iterator[Tree]:
    """Whole games, until they come to this many tokens. A shared prefix counts once."""
    batch = Tree()
    for lessons in games:
        for example in encode(lessons, chat):
            batch.add(example)
        if len(batch) >= tokens or len(batch.examples) >= tokens:
            yield batch
            batch = Tree()


class Training:
    """Each step depends on the seed and its number alone, so a resumed run ends as a whole one."""

    def __init__(
        self, spec: TeachSpec, student: Student, ordinary: Sequence[str], held_out: Sequence[str]
    ) -> None:
        self.spec, self.student, self.chat = spec, student, student.base.chat
        self.ordinary, self.held_out = ordinary, held_out
        self.optimiser = torch.optim.AdamW(
            student.weights.values(), betas=(0.9, 0.95), weight_decay=0
        )

    def run(self, games: Iterable[Sequence[Lesson]], folder: AdapterFolder) -> None:
        spec, log, saved = self.spec, self._resume(folder), time.monotonic()
        steps = batches(games, self.chat, spec.batch_tokens)
        longest = self.student.longest_in_a_tree(next(pack((first := next(steps)).examples, 1e9)))
        done = len(log["training"])
        with progress("Teaching", total=spec.steps - done) as bar:
            for step, batch in islice(enumerate(chain([first], steps), 1), done, spec.steps):
                log["training"].append(row := self._step(step, batch.examples, longest))
                if step in (*spec.checkpoint_steps(), spec.steps):
                    log["checkpoints"].append({"step": step, "drift": self._drift()})
                if step in spec.checkpoint_steps():
                    self.student.save(folder.checkpoint(step))
                if time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
                    folder.keep_state(self._state(), log)
                    saved = time.monotonic()
                bar.set_postfix_str(f"loss on answers {row['answers']:.3f}", refresh=False)
                bar.update()
        folder.finish(self.student.save, log)

    def _step(self, step: int, examples: Sequence[Example], longest: float) -> dict[str, float]:
        """Answers and moves each get their mean loss, so that neither outweighs the other."""
        spec, losses = self.spec, torch.zeros(2)
        totals = _shares(examples).sum(0)
        for tree in pack(examples, longest):
            loss = -self.student.log_probs(tree) @ _shares(tree.examples) / totals.clamp(min=1e-9)
            loss.sum().backward()
            losses += loss.detach()
        row = {"step": step, "answers": losses[0].item()}
        row |= {"moves": losses[1].item()} if totals[1] else {}
        if spec.kl_weight:
            drawn = int(derive_rng("kl", spec.seed, step).integers(len(self.ordinary)))
            drift = self.student.drift(*Passage.of(self.ordinary[drawn], self.chat)).mean()
            (spec.kl_weight * drift).backward()
            row["kl"] = drift.item()
        if not torch.nn.utils.clip_grad_norm_(self.student.weights.values(), 1.0).isfinite():
            raise UsageError(
                f"At step {step} the gradient is not finite. Lower `learning_rate`, or use "
                "`dtype='bfloat16'` or float32, with another `out`."
            )
        rising, falling = step / (_WARM_UP * spec.steps), (spec.steps + 1 - step) / spec.steps
        self.optimiser.param_groups[0]["lr"] = spec.learning_rate * min(
            rising, falling / (1 - _WARM_UP), 1
        )
        self.optimiser.step()
        self.optimiser.zero_grad()
        return row

    @torch.no_grad()
    def _drift(self) -> float:
        each = [self.student.drift(*Passage.of(text, self.chat)) for text in self.held_out]
        return torch.cat(each).mean().item()

    def _state(self) -> dict[str, Tensor]:
        moments = self.optimiser.state_dict()["state"].items()
        named = {f"{i}/{key}": value for i, each in moments for key, value in each.items()}
        return self.student.weights | named

    @torch.no_grad()
    def _resume(self, folder: AdapterFolder) -> Log:
        if not (state := folder.state()):
            return {"training": [], "checkpoints": []}
        tensors, log = state
        for name, weight in self.student.weights.items():
            weight.copy_(tensors.pop(name))
        saved = self.optimiser.state_dict()
        for name, value in tensors.items():
            index, key = name.split("/")
            saved["state"].setdefault(int(index), {})[key] = value
        self.optimiser.load_state_dict(saved)
        return log


def _shares(examples: Sequence[Example]) -> Tensor:
    """`[example, 2]`: its weight as an answer, and as a move."""
    return torch.tensor([[x.weight * x.is_answer, x.weight * (not x.is_answer)] for x in examples])
