"""Look up the bytes that a token stands for. They may not be text, since a character can take several tokens."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import orjson

from raysft.errors import RaysftError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Spelling(NamedTuple):
    data: bytes
    special: bool = False
    """Whether it is one of the tokenizer's added tokens, and not text that happens to read the same."""


Vocabulary = Callable[[int], Spelling]
"""A vocabulary takes a token's id."""


def load_vocabulary(files: Mapping[str, bytes]) -> Vocabulary:
    """Load the vocabulary from a tokenizer's files, which are given by name, as a store or a `Model` has them."""
    if "tokenizer.json" in files:
        return cache(_hugging_face_vocabulary(files["tokenizer.json"]))
    from raysft.tokenizing.mistral import load_mistral

    name = next(iter(files))
    return cache(_mistral_vocabulary(load_mistral(name, files[name]).instruct_tokenizer.tokenizer))


def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte of each character. A visible byte is written as itself, and the others from U+0100 on."""
    visible_bytes = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    other_bytes = [byte for byte in range(0x100) if byte not in visible_bytes]
    alphabet = {chr(byte): byte for byte in visible_bytes}
    for code_point, byte in enumerate(other_bytes, 0x100):
        alphabet[chr(code_point)] = byte
    return alphabet


@lru_cache(maxsize=4)
def _hugging_face_vocabulary(tokenizer_json: bytes) -> Vocabulary:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json.decode())
    except Exception as error:
        raise RaysftError(f"tokenizer.json cannot be loaded ({error}). `raysft verify` checks a store.") from None
    decoder = orjson.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    decoder_types = {step.get("type") for step in decoder.get("decoders", [decoder])}
    added_tokens = tokenizer.get_added_tokens_decoder()
    alphabet = _byte_level_alphabet()
    # A decoder drops the space before a text's first token, so each token is decoded after another.
    prefix_ids = tokenizer.encode("a", add_special_tokens=False).ids[:1]
    prefix_length = len(tokenizer.decode(prefix_ids, skip_special_tokens=False))

    def spell(token_id: int) -> Spelling:
        piece = tokenizer.id_to_token(token_id)
        if piece is None:
            return Spelling(f"id {token_id}".encode(), special=True)
        if token_id in added_tokens:
            content = added_tokens[token_id].content
            if not content.strip("▁ \t\r\n"):  # an added run of white space is ordinary text
                return Spelling(content.replace("▁", " ").encode())
            return Spelling(content.encode(), special=True)
        if "ByteLevel" in decoder_types and all(character in alphabet for character in piece):
            return Spelling(bytes(alphabet[character] for character in piece))
        byte_token = _BYTE_TOKEN.fullmatch(piece)
        if "ByteFallback" in decoder_types and byte_token:
            return Spelling(bytes.fromhex(byte_token[1]))
        text = tokenizer.decode([*prefix_ids, token_id], skip_special_tokens=False)
        return Spelling(text[prefix_length:].encode())

    return spell


def _mistral_vocabulary(tokenizer: Any) -> Vocabulary:
    def spell(token_id: int) -> Spelling:
        if token_id in tokenizer.special_ids:
            return Spelling(tokenizer.id_to_piece(token_id).encode(), special=True)
        if hasattr(tokenizer, "id_to_byte_piece"):  # Tekken has this, and SentencePiece does not
            return Spelling(tokenizer.id_to_byte_piece(token_id))
        piece = tokenizer.id_to_piece(token_id)
        byte_token = _BYTE_TOKEN.fullmatch(piece)
        if byte_token:
            return Spelling(bytes.fromhex(byte_token[1]))
        return Spelling(piece.replace("▁", " ").encode())

    return spell
