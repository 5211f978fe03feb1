"""Three ways to play and capture without selfrec, each written as its users would.

They do less than selfrec: no guess at every turn, no ideal observer and nothing stored. All take
the same prompts and token masks from `Rules`, and return the activations at the shown tokens.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import selfrec
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.settings import WORD_TOKENS, MirrorSettings
from selfrec.models.chat.encoding import common_length

Step = Callable[[dict[str, Any], tuple[list[int], list[int]]], tuple[Tensor, Tensor]]
"""From a pass's inputs and the sites among them, to the last logits and the sites' activations."""


@dataclass
class Rules:
    model: selfrec.HookedModel
    settings: MirrorSettings

    def shown(self, board: Board) -> tuple[list[int], list[int]]:
        """The ids that ask for the next move or the final guess, and the sites among them."""
        if len(board) == self.settings.turns:
            encoding = self.model.chat.encode_transcript(board.final())
        else:
            encoding = self.model.chat.encode(board.move_request().prompt)
        return encoding.ids, [position for span in encoding.spans for position in span.positions]

    def first_tokens(self, logits: Tensor) -> list[int]:
        return self.draw(logits.masked_fill(~self.model.vocabulary.starts_move(), -torch.inf))

    def draw(self, logits: Tensor) -> list[int]:
        return torch.multinomial(logits.float().softmax(-1), 1)[:, 0].tolist()

    def goes_on(self, word: list[int]) -> bool:
        return self.settings.moves == "word" and len(word) < WORD_TOKENS

    def continues(self, token: int) -> bool:
        return bool(self.model.vocabulary.continues_word[token])

    def played(self, board: Board, word: list[int]) -> Board:
        words = [word for word in builtin_words() if word in self.model.vocabulary.alphabet]
        return board.add(self.model.chat.decode(word).strip(), random.choice(words))


@torch.no_grad()
def plain_loop(rules: Rules, games: int) -> list[Tensor]:
    """TransformerLens, a game at a time, the whole history each turn, then `run_with_cache`."""
    bridge, device, kept = rules.model.bridge, rules.model.device, []
    names = [f"blocks.{layer}.hook_out" for layer in rules.model.layers[1:]]

    def logits(ids: list[int]) -> Tensor:
        return bridge(torch.tensor([ids], device=device))[:, -1]

    for game in range(games):
        board = Board(rules.settings, 1 + game % 2)
        for _ in range(rules.settings.turns):
            ids, _ = rules.shown(board)
            word = rules.first_tokens(logits(ids))
            while rules.goes_on(word) and rules.continues(t := rules.draw(logits(ids + word))[0]):
                word.append(t)
            board = rules.played(board, word)
        ids, sites = rules.shown(board)
        _, cache = bridge.run_with_cache(torch.tensor([ids], device=device), names_filter=names)
        kept.append(torch.stack([cache[name][0, sites] for name in names]).cpu())
    return kept


@torch.no_grad()
def careful_script(rules: Rules, games: int, step: Step) -> list[Tensor]:
    """All games in one batch on a KV cache, which is cropped after each move."""
    boards = [Board(rules.settings, 1 + game % 2) for game in range(games)]
    cache, kept = DynamicCache(), []
    mask = torch.zeros(games, 0, dtype=torch.long, device=rules.model.device)

    def feed(rows: list[list[int]], sites: list[list[int]]) -> Tensor:
        nonlocal mask
        width = max(map(len, rows))
        ids = mask.new_tensor([[0] * (width - len(row)) + row for row in rows])
        real = mask.new_tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        mask = torch.cat([mask, real], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        places = [(i, p + width - len(rows[i])) for i, own in enumerate(sites) for p in own]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        inputs |= {"past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
        logits, activations = step(inputs, ([i for i, _ in places], [p for _, p in places]))
        kept.append(activations.cpu())
        return logits[:, -1]

    opening, second = (rules.shown(b)[0] for b in (boards[0], boards[0].add("a", "a")))
    prefix, done = len(opening) - common_length(opening, second), [0] * games
    for _ in range(rules.settings.turns + 1):
        shown = [rules.shown(board) for board in boards]
        logits = feed(
            [ids[start:] for (ids, _), start in zip(shown, done, strict=True)],
            [[p - n for p in sites if p >= n] for (_, sites), n in zip(shown, done, strict=True)],
        )
        if len(boards[0]) == rules.settings.turns:
            break
        history, done = mask.shape[1] - prefix, [len(ids) - prefix for ids, _ in shown]
        words = [[token] for token in rules.first_tokens(logits)]
        open_words = {i for i, word in enumerate(words) if rules.goes_on(word)}
        while open_words:
            tokens = rules.draw(feed([word[-1:] for word in words], []))
            open_words = {i for i in open_words if rules.continues(tokens[i])}
            for i in open_words:
                words[i].append(tokens[i])
            open_words = {i for i in open_words if rules.goes_on(words[i])}
        cache.crop(history - mask.shape[1])
        mask = mask[:, :history]
        boards = [rules.played(*game) for game in zip(boards, words, strict=True)]
    return kept


def transformers_step(network: Any) -> Step:
    def step(inputs: dict[str, Any], sites: tuple[list[int], list[int]]) -> tuple[Tensor, Tensor]:
        output = network(**inputs, output_hidden_states=True)
        return output.logits, torch.stack([states[sites] for states in output.hidden_states])

    return step


def nnsight_step(network: Any) -> Step:
    import nnsight

    wrapped = nnsight.NNsight(network)

    def step(inputs: dict[str, Any], sites: tuple[list[int], list[int]]) -> tuple[Tensor, Tensor]:
        with wrapped.trace(**inputs):
            kept = nnsight.save(torch.stack([x.output[sites] for x in wrapped.model.layers]))
            logits = nnsight.save(wrapped.lm_head.output)
        return logits, kept

    return step
