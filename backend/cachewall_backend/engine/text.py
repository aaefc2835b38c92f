"""Turning token bytes into text that is safe to send: whole characters, and nothing of a stop string."""

import codecs


class TextStream:
    def __init__(self, stop: tuple[str, ...]) -> None:
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def push(self, data: bytes, *, last: bool) -> str:
        """The text that is now final. A tail that may begin a stop string is held back."""
        text = self._held + self._decoder.decode(data, last)
        if hits := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(hits)]
        cut = len(text) if last else self._undecided_from(text)
        self._held = text[cut:]
        return text[:cut]

    def _undecided_from(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        return next(starts, len(text))
