"""A `tokenizer.json`, set up by the files beside it as in `transformers`, on either major version of `tokenizers`.

The library remembers the words that it has split, and splits them about ten times faster the next time. All tenants
share that cache, so the time of one tenant's request could show which rare words another has sent. Versions 0.x let
us turn the cache off. Versions 1.x do not, so there every call lasts as long as it would with an empty cache.
"""

import random
import string
import time
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from cachewall_wire.errors import UnsupportedLibraryError
from cachewall_wire.tokenizer_settings import apply_settings, read_settings

# For versions 1.x, whose calls are made to last as long as with an empty cache.
_SAMPLES = 3
_SAMPLE_WORDS = 400
_SAMPLE_WORD_LETTERS = 12
_MARGIN = 3  # times the measured time of unseen words
_LEAST_S = 0.0002


class TokenizerFile:
    """Turns text into token ids."""

    def __init__(self, file: Path) -> None:
        """Load a `tokenizer.json` and its settings.

        Raises `ValueError` if a file cannot be read, and `UnsupportedLibraryError` if the cache would show.
        """
        self._compiled = hasattr(tokenizers, "CompiledTokenizer")  # as in versions 1.x
        try:
            text = file.read_bytes()
            parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])  # The vocabulary stays undecoded.
        except (OSError, msgspec.DecodeError) as error:
            raise ValueError(f"cannot read {file}: {error}") from error
        self.settings = read_settings(file.parent, parts, is_byte_level=b'"ByteLevel"' in text)
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(apply_settings(parts, self.settings))
            if self._compiled:
                loaded.truncation = loaded.padding = None
                loaded = loaded.compile()
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"cannot read {file}: {error}") from error
        self._tokenizer = loaded
        if self._compiled:
            self.added: dict[int, Any] = loaded.added_tokens
            self._cold_seconds_per_byte = self._time_unseen_words()
        else:
            loaded.no_truncation()
            loaded.no_padding()
            _turn_cache_off(loaded.model)
            self.added = loaded.get_added_tokens_decoder()

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Return the text's token ids. This blocks, and releases the interpreter."""
        if not self._compiled:
            return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)
        started = time.perf_counter()
        duration = _LEAST_S + _MARGIN * self._cold_seconds_per_byte * len(text.encode())
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special).ids
        elapsed = time.perf_counter() - started
        while duration < elapsed:
            duration *= 2
        time.sleep(duration - elapsed)
        return tokens

    def id_to_token(self, number: int) -> str | None:
        """Return the token that has an id, or None if none has."""
        token: str | None = self._tokenizer.id_to_token(number)
        return token

    def token_to_id(self, token: str) -> int | None:
        """Return a token's id, or None if the vocabulary lacks it."""
        number: int | None = self._tokenizer.token_to_id(token)
        return number

    def _time_unseen_words(self) -> float:
        """Measure the seconds that it takes to split a byte of random words, none of which is in the cache."""
        rates = []
        for _ in range(_SAMPLES):
            text = " ".join(_random_word() for _ in range(_SAMPLE_WORDS))
            started = time.perf_counter()
            self._tokenizer.encode(text)
            rates.append((time.perf_counter() - started) / len(text))
        return min(rates)


def _random_word() -> str:
    return "".join(random.choices(string.ascii_letters, k=_SAMPLE_WORD_LETTERS))


def _turn_cache_off(model: Any) -> None:
    """Turn off the cache of a 0.x tokenizer's model, or raise `UnsupportedLibraryError`."""
    if isinstance(model, tokenizers.models.WordLevel | tokenizers.models.WordPiece):
        return  # These have no cache.
    if not hasattr(model, "_resize_cache"):
        raise UnsupportedLibraryError("tokenizers", "its cache of words, which tenants would share, cannot be emptied")
    model._resize_cache(0)
