"""Turning text into tokens and back, and rendering the model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cachewall_backend.errors import StartupError
from cachewall_backend.model.files import read_json
from cachewall_wire.chat_template import ChatTemplate
from cachewall_wire.errors import UnsupportedLibraryError, invalid
from cachewall_wire.tokenizer import TokenizerFile

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """All that the backend needs from a model's tokenizer files."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        tokenizer_json = read_json(folder, "tokenizer.json")
        try:
            self._tokenizer = TokenizerFile(folder / "tokenizer.json")
        except (ValueError, UnsupportedLibraryError) as error:
            raise StartupError(str(error)) from error
        self.special_tokens = frozenset(token for token, entry in self._tokenizer.added.items() if entry.special)

        # Each token's own bytes: a character can be split between two, and log probabilities report them.
        is_byte_level = "ByteLevel" in json.dumps(tokenizer_json.get("decoder"))
        self.token_bytes = [self._bytes_of(token, is_byte_level=is_byte_level) for token in range(vocab_size)]
        self._longest_token_bytes = max(map(len, self.token_bytes))

        settings = self._tokenizer.settings
        try:
            self.template = ChatTemplate.load(folder, settings)
        except ValueError as error:
            raise StartupError(str(error)) from error
        self.eos_tokens: frozenset[int] = frozenset()
        if eos_token := settings.special_tokens.get("eos_token"):
            self.eos_tokens = frozenset(token for token in self.ids_of([eos_token]) if token < vocab_size)

    def ids_of(self, tokens: Sequence[str]) -> frozenset[int]:
        """Return the ids of those of the tokens that the vocabulary has."""
        token_ids = [self._tokenizer.token_to_id(token) for token in tokens]
        return frozenset(token_id for token_id in token_ids if token_id is not None)

    def min_token_count(self, text: str) -> int:
        """Return a cheap lower bound of the text's tokens, for refusing a huge text without tokenizing it."""
        return len(text) // self._longest_token_bytes

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Return the text's token ids. This blocks."""
        return self._tokenizer.encode(text, add_special=add_special)

    def render_chat(
        self,
        messages: Sequence[dict[str, Any]],
        tools: Sequence[object] = (),
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt that the chat template makes of the messages, or raise a 400."""
        if self.template is None:
            raise invalid("This model has no chat template. Use /v1/completions.", "messages")
        return self.template.render(messages, tools, add_generation_prompt=add_generation_prompt, variables=variables)

    def _bytes_of(self, token: int, *, is_byte_level: bool) -> bytes:
        if token in self._tokenizer.added:
            content: str = self._tokenizer.added[token].content
            return content.encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if is_byte_level:
            return _decode_byte_level(piece)
        return _decode_sentencepiece(piece)


# Byte-level vocabularies spell a visible byte as itself, and the others as code points from 256 on.
_INVISIBLE_BYTES = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_BYTE_OF_CODE_POINT = {256 + rank: byte for rank, byte in enumerate(_INVISIBLE_BYTES)}


def _decode_byte_level(piece: str) -> bytes:
    return piece.translate(_BYTE_OF_CODE_POINT).encode("latin-1", "replace")


def _decode_sentencepiece(piece: str) -> bytes:
    if fallback := _BYTE_FALLBACK.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    return piece.replace("\u2581", " ").encode()
