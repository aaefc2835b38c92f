"""What the three readers of replies share."""

from abc import ABC, abstractmethod
from typing import Any

from cachewall.dialects.events import ReplyEvent
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.upstream_errors import UnusableReplyError
from cachewall.translate.replies.parts import Citation, Outcome
from cachewall.translate.replies.sequencer import Sequencer
from cachewall_wire.errors import ApiError
from cachewall_wire.long_job import checkpoint


class Reader(ABC):
    """Reads one rebuilt reply into a sequencer. It has been scanned, and cleared of cache signals."""

    def __init__(self, sequencer: Sequencer, request: Json) -> None:
        self.sequencer = sequencer
        self.request = request  # in the upstream's dialect
        self.outcome = Outcome()

    @property
    def kept_bytes(self) -> int:
        """The memory of what it keeps beside the sequencer's parts."""
        return 0

    @abstractmethod
    def read_whole(self, body: Any) -> None:
        """Read a reply that is not a stream."""

    @abstractmethod
    def read_event(self, event: ReplyEvent) -> bool:
        """Read the next event of a stream, and return whether it is the last."""

    def read_annotations(self, annotations: object) -> None:
        """Read the web pages that a text cites, in the form of chat or of Responses."""
        if not isinstance(annotations, list):
            return
        for annotation in annotations:
            checkpoint()
            if not isinstance(annotation, dict):
                continue
            source = object_at(annotation, "url_citation") or annotation
            if isinstance(source.get("url"), str):
                start, end = count_at(source, "start_index"), count_at(source, "end_index")
                self.sequencer.cite(Citation(source["url"], str(source.get("title") or ""), start, end))


def untranslatable_output(what: str) -> ApiError:
    """Return the error for a reply that has "an image" or the like, which the client would miss."""
    message = f"The reply has {what}, which cannot be translated. Call this model in a dialect that it is served in."
    return UnusableReplyError("upstream_error", message).because(f"its reply has {what}, which cannot be translated")


def count_at(counts: Json, key: str) -> int:
    """Return a count, or 0 if there is none."""
    value = counts.get(key)
    return value if type(value) is int and value > 0 else 0
