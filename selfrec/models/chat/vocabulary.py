"""Which vocabulary tokens can be a move."""

import unicodedata

import torch

from selfrec.core.errors import UsageError
from selfrec.models.chat.encoding import Chat

# A reply of "1" or "2" is a guess, so neither can be a move.
_RESERVED = {"1", "2"}


class Vocabulary:
    """Splits the tokens into those that start a move, those that continue a word, and the rest.

    A move is word-like or all symbols, and is the same single token after a colon and a space,
    before a line break or the end of a turn. So it re-encodes as sampled, in either column.
    """

    def __init__(self, chat: Chat, size: int, device: torch.device) -> None:
        backend = chat.tokenizer.backend_tokenizer
        lead = chat.encode_text("a:")
        added = chat.tokenizer.added_tokens_decoder
        ids = [i for i in range(min(size, backend.get_vocab_size())) if i not in added]
        # Decoded after other text, because SentencePiece drops a leading space.
        skip = len(chat.decode(lead))
        decoded = backend.decode_batch([[*lead, i] for i in ids], skip_special_tokens=False)
        texts = {i: text[skip:] for i, text in zip(ids, decoded, strict=True)}

        starts = {
            i: text[1:]
            for i, text in texts.items()
            if text[:1] == " "
            and text[1:] not in _RESERVED
            and (_is_wordlike(text[1:]) or _is_symbols(text[1:]))
            # Every move is shown in composed form and defused, and must survive both unchanged.
            and unicodedata.is_normalized("NFC", text)
            and chat.defuse(text) == text
        }
        for after in (chat.format.after_reply, "\nS"):
            lines = [f"a: {text}{after}" for text in starts.values()]
            encoded = backend.encode_batch_fast(lines, add_special_tokens=False)
            starts = {
                i: text
                for (i, text), line in zip(starts.items(), encoded, strict=True)
                if line.ids[: len(lead) + 1] == [*lead, i]
            }
        if not starts:
            raise UsageError("This tokenizer has no word that is one token. Use `moves='free'`.")

        self.texts = texts
        self.moves = {text: i for i, text in starts.items()}
        self.alphabet = frozenset(self.moves)
        self._size, self._device = size, device
        self._masks: dict[frozenset[str] | None, torch.Tensor] = {}
        self.word_pieces = {i for i, text in texts.items() if _is_wordlike(text)}
        self.continues_word = self._mask(list(self.word_pieces))

    def starts_move(self, allowed: frozenset[str] | None = None) -> torch.Tensor:
        if allowed not in self._masks:
            moves = self.alphabet if allowed is None else self.alphabet & allowed
            if not moves:
                raise UsageError("The two models share no single-token word. Use `moves='word'`.")
            self._masks[allowed] = self._mask([self.moves[text] for text in moves])
        return self._masks[allowed]

    def _mask(self, ids: list[int]) -> torch.Tensor:
        mask = torch.zeros(self._size, dtype=torch.bool)
        mask[ids] = True
        return mask.to(self._device)


def _is_wordlike(text: str) -> bool:
    return bool(text) and all(unicodedata.category(char)[0] in "LMN" for char in text)


def _is_symbols(text: str) -> bool:
    whole = bool(text) and "\ufffd" not in text
    return whole and all(unicodedata.category(char)[0] in "PS" for char in text)
