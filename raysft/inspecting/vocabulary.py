"""What each token stands for, as bytes: a character may be split over several tokens."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import orjson

from raysft.errors import RaysftError

_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies write a visible byte as itself, and the others as the characters from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class Spelling(NamedTuple):
    data: bytes
    special: bool = False
    """It is one of the tokenizer's added tokens, and not text that happens to read the same."""


Vocabulary = Callable[[int], Spelling]


def load_vocabulary(files: Mapping[str, bytes]) -> Vocabulary:
    """From the tokenizer's files, by name, as a store or a Model has them."""
    if "tokenizer.json" in files:
        return cache(_of_tokenizers(files["tokenizer.json"]))
    from raysft.tokenizing.mistral import load_mistral

    name = next(iter(files))
    return cache(_of_mistral(load_mistral(name, files[name]).instruct_tokenizer.tokenizer))


@lru_cache(maxsize=4)
def _of_tokenizers(source: bytes) -> Vocabulary:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(source.decode())
    except Exception as error:
        raise RaysftError(f"tokenizer.json cannot be loaded ({error}). `raysft verify` checks a store.") from None
    decoder = orjson.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
    added = tokenizer.get_added_tokens_decoder()
    # Decoders treat a text's first token apart, dropping its space, so each token is decoded after another.
    before = tokenizer.encode("a", add_special_tokens=False).ids[:1]
    lead = len(tokenizer.decode(before, skip_special_tokens=False))

    def spell(token: int) -> Spelling:
        piece = tokenizer.id_to_token(token)
        if piece is None:
            return Spelling(f"id {token}".encode(), True)
        if token in added and not added[token].content.strip("▁ \t\r\n"):
            return Spelling(added[token].content.replace("▁", " ").encode())
        if token in added:
            return Spelling(added[token].content.encode(), True)
        if "ByteLevel" in steps and all(character in _BYTE_OF for character in piece):
            return Spelling(bytes(_BYTE_OF[character] for character in piece))
        if "ByteFallback" in steps and (byte := _ONE_BYTE.fullmatch(piece)):
            return Spelling(bytes.fromhex(byte[1]))
        return Spelling(tokenizer.decode([*before, token], skip_special_tokens=False)[lead:].encode())

    return spell


def _of_mistral(tokenizer: Any) -> Vocabulary:
    def spell(token: int) -> Spelling:
        if token in tokenizer.special_ids:
            return Spelling(tokenizer.id_to_piece(token).encode(), True)
        if hasattr(tokenizer, "id_to_byte_piece"):
            return Spelling(tokenizer.id_to_byte_piece(token))
        piece = tokenizer.id_to_piece(token)
        byte = _ONE_BYTE.fullmatch(piece)
        return Spelling(bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode())

    return spell
