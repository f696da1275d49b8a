"""This is the tokenizer for the models that mistral-common serves. `rendering.mistral` uses it."""

import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from raysft.errors import RaysftError
from raysft.tokenizing.specials import Specials
from raysft.tokenizing.tokenizer import Draft
from raysft.types import Ids, Sample


# Loading Tekken takes a second, and `inspect` needs it both to tokenize and to spell tokens.
@lru_cache(maxsize=8)
def load_mistral(name: str, data: bytes) -> Any:
    """Return mistral-common's tokenizer for a file of this name and content. The name tells it the version."""
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / name
        file.write_bytes(data)
        try:
            return MistralTokenizer.from_file(file, ValidationMode.agnostic)
        except Exception as error:
            raise RaysftError(f"mistral-common cannot load {name} ({error}). Download the model again.") from None


class MistralTokenizer:
    adds_bos = True
    reads_specials = False  # mistral-common always encodes special-token text as characters.
    eos_text = "</s>"
    fallbacks = 0

    def __init__(self, name: str, data: bytes) -> None:
        self.chat = load_mistral(name, data)
        """mistral-common's tokenizer for whole chats."""
        self._text_tokenizer = self.chat.instruct_tokenizer.tokenizer
        self.bos_id = self._text_tokenizer.bos_id
        self.eos_id = self._text_tokenizer.eos_id
        self.pad_id = self._text_tokenizer.pad_id
        if self.pad_id < 0:
            self.pad_id = self.eos_id
        self.vocab_size = self._text_tokenizer.n_words
        self.specials = Specials(map(self._text_tokenizer.id_to_piece, self._text_tokenizer.special_ids))
        self.notices: list[str] = []

    def without_engine(self) -> "MistralTokenizer":
        return self

    def token_id(self, token: str) -> int | None:
        """Return the id of a special token, or None for any other text."""
        for special_id in self._text_tokenizer.special_ids:
            if self._text_tokenizer.id_to_piece(special_id) == token:
                return special_id
        return None

    def encode(self, drafts: Sequence[Draft]) -> list[Sample]:
        samples = []
        for draft in drafts:
            if draft.ids is None:
                samples.append(self._encode_document(draft))
            else:  # A chat was tokenized as it was rendered.
                samples.append(Sample(draft.ids, draft.targets))
        return samples

    def _encode_document(self, draft: Draft) -> Sample:
        """mistral-common gives no offsets, so a target's edge is found by tokenizing the text before that edge."""
        ids = self._encode_text(draft.text)
        targets = []
        for start, end, weight in draft.targets:
            start_token = common_prefix_tokens(ids, self._encode_text(draft.text[:start]))
            ids_up_to_end = self._encode_text(draft.text[:end])
            end_token = common_prefix_tokens(ids, ids_up_to_end)
            if end_token < len(ids_up_to_end):  # A token lies across the end, and so is trained too.
                end_token = min(len(ids), end_token + 1)
            targets.append((start_token, end_token, weight))
        return Sample(ids, targets)

    def _encode_text(self, text: str) -> Ids:
        return np.array(self._text_tokenizer.encode(text, bos=False, eos=False), np.int32)


def common_prefix_tokens(ids: Ids, other_ids: Ids) -> int:
    """Return how many tokens two sequences start with alike."""
    length = min(len(ids), len(other_ids))
    differences = np.flatnonzero(ids[:length] != other_ids[:length])
    if len(differences):
        return int(differences[0])
    return length
