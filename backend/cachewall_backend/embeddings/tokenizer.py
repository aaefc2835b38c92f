"""Turning a text into the tokens that sentence-transformers would give the model."""

import re

from cachewall_backend.embeddings.config import EmbeddingConfig
from cachewall_backend.errors import StartupError
from cachewall_wire.errors import UnsupportedLibraryError
from cachewall_wire.tokenizer import TokenizerFile


class EmbeddingTokenizer:
    """A model's tokenizer, with its `do_lower_case`. It never truncates."""

    def __init__(self, config: EmbeddingConfig) -> None:
        """Raises `StartupError`."""
        try:
            self._file = TokenizerFile(config.folder / config.encoder_path / "tokenizer.json")
        except (ValueError, UnsupportedLibraryError) as error:
            raise StartupError(str(error)) from error
        self._lower_case = config.lower_case
        self._special_texts = {token: entry.content for token, entry in self._file.added.items() if entry.special}
        # Python writes a sigma at the end of a word in another form, and the library does not.
        self._not_simply_lowered = re.compile("|".join([*map(re.escape, self._special_texts.values()), "\u03a3"]))

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """Return the text's token ids. This blocks."""
        if self._lower_case:
            text = self._lowered(text)
        return self._file.encode(text, add_special=add_special)

    def encode_prompt(self, prompt: str) -> list[int]:
        """Return the tokens with which an input starts if it has this prompt."""
        if not prompt:
            return []
        tokens = self.encode(prompt)
        if tokens and tokens[-1] in self._special_texts:
            return tokens[:-1]
        return tokens

    def _lowered(self, text: str) -> str:
        """Put all but the special tokens in lower case."""
        pieces = []
        start = 0
        for match in self._not_simply_lowered.finditer(text):
            pieces += [text[start : match.start()].lower(), match[0].replace("\u03a3", "\u03c3")]
            start = match.end()
        return "".join(pieces) + text[start:].lower()
