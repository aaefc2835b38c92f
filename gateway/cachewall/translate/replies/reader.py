"""What the three readers of replies share."""

from abc import ABC, abstractmethod
from typing import Any

from cachewall.dialects.events import ReplyEvent
from cachewall.dialects.json_values import Json
from cachewall.translate.replies.parts import Outcome
from cachewall.translate.replies.sequencer import Sequencer


class Reader(ABC):
    """Reads one rebuilt reply into a sequencer. It has been scanned, and cleared of cache signals."""

    def __init__(self, sequencer: Sequencer, request: Json) -> None:
        self.sequencer = sequencer
        self.request = request  # in the upstream's dialect
        self.outcome = Outcome()
        self.kept_bytes = 0

    @abstractmethod
    def read_whole(self, body: Any) -> None:
        """Read a reply that is not a stream."""

    @abstractmethod
    def read_event(self, event: ReplyEvent) -> bool:
        """Read the next event of a stream, and return whether it is the last."""


def tokens_at(counts: Json, key: str) -> int:
    """Return a count, or 0 if there is none."""
    value = counts.get(key)
    return value if isinstance(value, int) else 0
