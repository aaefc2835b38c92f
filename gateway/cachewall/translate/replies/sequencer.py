"""Putting a reply's parts in the one order that every client accepts: each is opened, filled and closed in turn.

An upstream may interleave calls, or send text in the middle of one. What cannot be written yet waits here.
"""

from collections import deque
from collections.abc import Callable
from sys import getsizeof

from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.translate.arguments import freeform_input
from cachewall.translate.replies.parts import Citation, Outcome, Part, PartKind, Writer
from cachewall.translate.tool_names import ToolNames
from cachewall_wire.long_job import checkpoint

_PIECE_BYTES = 8  # for its place in a list
_PART_BYTES = 1024


class Sequencer:
    """Takes the pieces of one reply from a reader, and gives them to a writer. Without one, it only collects them."""

    def __init__(self, writer: Writer | None, names: ToolNames, seal: Callable[[Json], str], reply_id: str) -> None:
        self.parts: list[Part] = []  # those that have been opened
        self.characters = 0  # of all pieces
        self.kept_bytes = 0
        self._writer = writer
        self._names = names
        self._seal = seal
        self._reply_id = reply_id
        self._waiting: deque[Part] = deque()  # The first may be open.
        self._open_part: Part | None = None
        self._written_pieces = 0  # of the open part
        self._call_ids: set[str] = set()
        self._all_citations: set[Citation] = set()
        self._new_citations: list[Citation] = []  # that no text has taken yet

    def add_text(self, kind: PartKind, text: str) -> None:
        """Add a piece of text, of a refusal or of reasoning."""
        if text:
            self.add_to(self._latest(kind), text)

    def begin_call(self, call_id: str = "", name: str = "") -> Part:
        """Begin a call. Its id and its name may be changed until its arguments come."""
        return self.begin(Part("call", call_id=call_id, upstream_name=name))

    def begin(self, part: Part) -> Part:
        """Put a part next in line."""
        if self._waiting and self._waiting[-1].kind != "call":  # More of it can be another part.
            self._waiting[-1].is_complete = True
        self._waiting.append(part)
        self.kept_bytes += _PART_BYTES
        return part

    def cite(self, citation: Citation) -> None:
        """Add a citation to the next text that ends. One that is repeated counts once."""
        if citation not in self._all_citations:
            self._all_citations.add(citation)
            self._new_citations.append(citation)
            self.kept_bytes += _PART_BYTES + getsizeof(citation.url) + getsizeof(citation.title)

    def add_to(self, part: Part, text: str) -> None:
        """Add a piece to a part that has begun."""
        if not text or (part.is_closed and text.isspace()):
            return
        if part.is_closed:
            raise malformed_reply()  # The client has been told that the call was whole.
        part.pieces.append(text)
        self.characters += len(text)
        self.kept_bytes += getsizeof(text) + _PIECE_BYTES
        if part is self._open_part and self._writer:  # as nearly always
            self._writer.add(part, text)
            self._written_pieces += 1
        else:
            self._advance()

    def end_reasoning(self, state: Json) -> None:
        """End the latest reasoning, or add some that has no text, with what its upstream will want back."""
        if not state and not self._is_latest("reasoning"):
            return
        part = self._latest("reasoning")
        part.seal = self._seal(state)
        self.kept_bytes += len(part.seal)
        self.end(part)

    def end_text(self) -> None:
        """End the latest part if it is text, so that more text will be a part of its own."""
        if self._waiting and self._waiting[-1].kind in ("text", "refusal"):
            self.end(self._waiting[-1])

    def end(self, part: Part) -> None:
        """Note that a part is complete."""
        part.is_complete = True
        self._advance()

    def finish(self, outcome: Outcome) -> None:
        """Write all that is still waiting, and the stream's end."""
        for part in self._waiting:
            part.is_complete = True
        self._advance()
        if self._new_citations:  # No text was left to take them.
            sources = "".join(f"\n{citation.url}" for citation in self._new_citations)
            self.add_text("text", "\n\nSources:" + sources)
            self.end_text()
        if self._writer:
            if not self.parts:
                self._writer.begin()
            self._writer.end(self.parts, outcome)

    def _is_latest(self, kind: PartKind) -> bool:
        """Return whether the latest part is of this kind, and can take more."""
        return bool(self._waiting) and self._waiting[-1].kind == kind and not self._waiting[-1].is_complete

    def _latest(self, kind: PartKind) -> Part:
        if self._is_latest(kind):
            return self._waiting[-1]
        return self.begin(Part(kind))

    def _advance(self) -> None:
        """Write as much as can be written now."""
        while self._waiting:
            checkpoint()
            part = self._waiting[0]
            if part is not self._open_part:
                if not part.is_complete and self._must_wait(part):
                    return
                if part.kind == "call" and not part.upstream_name and not part.pieces:  # It was only an empty entry.
                    self._waiting.popleft()
                    continue
                self._open(part)
            if self._writer and self._written_pieces < len(part.pieces):
                self._writer.add(part, "".join(part.pieces[self._written_pieces :]))
                self._written_pieces = len(part.pieces)
            if not part.is_complete:
                return
            self._close(part)

    def _must_wait(self, part: Part) -> bool:
        """Return whether too little is known of an unfinished part to open it."""
        if part.kind != "call":
            return not part.pieces
        if part.has_no_arguments or not part.upstream_name:
            return True
        # A freeform tool's input can be taken out of its JSON only when that is whole.
        return self._names.is_freeform(self._names.for_client(part.upstream_name)) and not part.has_plain_input

    def _open(self, part: Part) -> None:
        if part.kind == "call":
            self._prepare_call(part)
        if self._writer and not self.parts:  # Not sooner: until now, another model could still take over.
            self._writer.begin()
        part.is_opened = True
        part.number = len(self.parts)
        self.parts.append(part)
        self._open_part = part
        self._written_pieces = 0
        if self._writer:
            self._writer.open(part)

    def _prepare_call(self, part: Part) -> None:
        part.tool = self._names.for_client(part.upstream_name)
        part.is_freeform = self._names.is_freeform(part.tool)
        if part.is_freeform and not part.has_plain_input:
            part.pieces = [freeform_input(part.text)]
        elif not part.is_freeform and not part.pieces:
            part.pieces = ["{}"]
        if not part.call_id or part.call_id in self._call_ids:
            part.call_id = f"call_{self._reply_id[:24]}_{len(self.parts)}"
        self._call_ids.add(part.call_id)

    def _close(self, part: Part) -> None:
        if part.kind == "reasoning" and not part.seal:
            part.seal = self._seal({})
        if part.kind == "text":
            part.citations, self._new_citations = self._new_citations, []
        part.is_closed = True
        self._waiting.popleft()
        self._open_part = None
        if self._writer:
            self._writer.close(part)
