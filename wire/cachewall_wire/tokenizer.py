"""A `tokenizer.json`, on either major version of the `tokenizers` library.

The library remembers the words that it has split, and splits them about ten times faster the next time. All tenants
share that cache, so the time of one tenant's request could show which rare words another has sent. Versions 0.x let
us turn the cache off. Versions 1.x do not, so there every call lasts as long as it would with an empty cache.
"""

import random
import string
import time
from pathlib import Path
from typing import Any

import tokenizers

from cachewall_wire.errors import UnsupportedLibraryError

_SAMPLE_WORDS, _SAMPLES = 400, 3
_MARGIN = 3
_LEAST_S = 0.0002


class TokenizerFile:
    def __init__(self, file: Path) -> None:
        """Raises `ValueError` if the file cannot be read, and `UnsupportedLibraryError` if the cache would show."""
        self._compiled = hasattr(tokenizers, "CompiledTokenizer")
        try:
            loaded: Any = tokenizers.Tokenizer.from_file(str(file))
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
        """The text's token ids. This blocks, and releases the interpreter."""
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
        token: str | None = self._tokenizer.id_to_token(number)
        return token

    def token_to_id(self, token: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(token)
        return number

    def _time_unseen_words(self) -> float:
        """Seconds for each byte of random words, none of which is in the cache."""
        rates = []
        for _ in range(_SAMPLES):
            text = " ".join("".join(random.choices(string.ascii_letters, k=12)) for _ in range(_SAMPLE_WORDS))
            started = time.perf_counter()
            self._tokenizer.encode(text)
            rates.append((time.perf_counter() - started) / len(text))
        return min(rates)


def _turn_cache_off(model: Any) -> None:
    if isinstance(model, tokenizers.models.WordLevel | tokenizers.models.WordPiece):
        return  # These have no cache.
    if not hasattr(model, "_resize_cache"):
        raise UnsupportedLibraryError("tokenizers", "its cache of words, which tenants would share, cannot be emptied")
    model._resize_cache(0)
