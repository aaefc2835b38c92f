"""Reading the tool calls of a chat stream, whose arguments may start with a placeholder or be given twice."""

from collections.abc import Collection

from cachewall.dialects.chat.tool_calls import Call, ToolCalls
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.translate.arguments import as_text, freeform_input
from cachewall.translate.replies.parts import Part
from cachewall.translate.replies.sequencer import Sequencer
from cachewall_wire.long_job import checkpoint


class StreamedCalls:
    """Gives a sequencer the same calls that `assemble_message` would find in the whole stream."""

    def __init__(self, sequencer: Sequencer, tool_names: Collection[str]) -> None:
        self._sequencer = sequencer
        self._calls = ToolCalls(tool_names)
        self._parts: list[Part] = []  # by the calls' numbers
        self._complete: set[int] = set()  # the numbers of those whose arguments are complete JSON
        self._repeats: dict[int, Part] = {}  # the arguments that came after complete ones
        self._original: Part | None = None  # of which the latest call may be only a copy

    @property
    def kept_bytes(self) -> int:
        return self._calls.memory_bytes

    def read(self, fragment: Json) -> Part:
        """Read one entry of a delta's `tool_calls`, and return the call that it belongs to."""
        call = self._calls.place(fragment)
        if call.number == len(self._parts):
            self._settle_latest()
            self._parts.append(self._begin(call))
        part = self._parts[call.number]
        if not part.is_opened:
            part.call_id, part.upstream_name = call.id, call.name

        text = as_text(object_at(fragment, "function").get("arguments") or "")
        if call.number in self._complete and text.lstrip().startswith("{"):
            if part.has_no_arguments:
                part.pieces = []
            else:
                self._repeats[call.number] = Part("call")
        self._sequencer.add_to(self._repeats.get(call.number, part), text)
        if call.arguments.is_complete:
            self._complete.add(call.number)
        else:
            self._complete.discard(call.number)
        return part

    def finish(self) -> None:
        """End every call. Raises if one was given other arguments after the client had its first."""
        self._settle_latest()
        for number, repeat in self._repeats.items():
            checkpoint()
            if not repeat.has_no_arguments and not _is_copy(repeat, self._parts[number]):
                raise malformed_reply()
        for part in self._parts:
            checkpoint()
            self._sequencer.end(part)

    def _begin(self, call: Call) -> Part:
        if call.may_repeat is None:
            return self._sequencer.begin_call()
        earlier = self._parts[call.may_repeat]
        if earlier.has_no_arguments:  # It was a placeholder.
            earlier.pieces = []
            return earlier
        self._original = earlier
        return Part("call")  # The sequencer gets it once it has turned out to be no copy.

    def _settle_latest(self) -> None:
        """Pass the latest call on unless it is a copy, and end it unless more of its arguments may yet come."""
        if not self._parts:
            return
        latest = self._parts[-1]
        if self._original and not _is_copy(latest, self._original):
            self._sequencer.begin(latest)
        self._original = None
        if len(self._parts) - 1 in self._complete and not latest.has_no_arguments:
            self._sequencer.end(latest)


def _is_copy(call: Part, original: Part) -> bool:
    if original.is_freeform:
        return freeform_input(call.text) == original.text
    return call.text.strip() == original.text.strip()
