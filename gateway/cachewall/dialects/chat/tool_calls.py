"""Finding the tool call that each fragment of a stream belongs to.

OpenAI gives each call an index of its own, and its id and name once. Other providers repeat, skip or leave out indexes,
repeat or split names, and repeat ids or make a new one for each fragment. So no one of these decides. What settles a
doubt is whether the arguments so far are complete JSON, and whether the fragment's begin an object.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from cachewall.dialects.chat.json_progress import JsonProgress, is_complete_json
from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import malformed_reply

_MISSING_IDS = ("", "null")  # Mistral writes the second.
_MAX_JOINED_NAME_CHARACTERS = 1024
_MAX_LEADING_BLANKS = 64
_CALL_BYTES = 600  # of memory, beside its id and name


@dataclass(slots=True)
class Call:
    """What is known of one call. Its arguments are not kept."""

    number: int  # in the order in which the calls began
    index: int | None
    id: str = ""
    name: str = ""
    arguments: JsonProgress = field(default_factory=JsonProgress)
    began_again: bool = False  # Its arguments were complete, and then more came.
    may_repeat: int | None = None  # the number of an earlier call with the same index, id and name
    # An id or a name that came alone. Only the next fragment shows whether it began another call.
    next_id: str = ""
    next_name: str = ""


class _Fragment(NamedTuple):
    position: int | None  # its `index`
    id: str
    name: str
    text: str  # of the arguments
    is_free_text: bool  # It is a custom tool's input, and not JSON.

    @property
    def begins_arguments(self) -> bool:
        """Whether it has arguments, and they could be the first of a call."""
        if self.is_free_text:
            return bool(self.text and self.name)
        return self.text[:_MAX_LEADING_BLANKS].lstrip().startswith("{")

    @property
    def may_be_first(self) -> bool:
        """Whether its arguments, or its lack of them, would suit the first fragment of a call."""
        return not self.text or self.begins_arguments


class ToolCalls:
    """The calls of one choice. `tool_names` are those that the request defines."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self.calls: list[Call] = []
        self.memory_bytes = 0
        self._tool_names = tool_names
        self._latest: Call | None = None
        self._by_index: dict[int, Call] = {}
        self._by_id: dict[str, Call] = {}

    def place(self, tool_call: Json) -> Call:
        """Return the call that an entry of a delta's `tool_calls` begins or continues."""
        fragment = _fragment_of(tool_call)
        earlier, is_continued = self._earlier_call(fragment)
        call = earlier if earlier and is_continued else self._begin(fragment, earlier)
        self._add(call, fragment)
        self._latest = call
        return call

    def continue_latest(self, index: int | None, text: str) -> Call | None:
        """Add arguments that come with only an index to the latest call, if they can belong to no other."""
        call = self._latest
        if call is None or index != call.number or index != call.index or call.arguments.is_complete or call.next_id:
            return None
        call.arguments.add(text)
        return call

    def _earlier_call(self, fragment: _Fragment) -> tuple[Call | None, bool]:
        """Return the call that a fragment is most likely to continue, and whether it does."""
        at_index = self._latest if fragment.position is None else self._by_index.get(fragment.position)
        if at_index and fragment.id == at_index.id:
            return at_index, not self._is_another(at_index, fragment)
        if with_id := self._by_id.get(fragment.id):
            if fragment.position in (None, with_id.index):
                return with_id, not self._is_another(with_id, fragment)
            return with_id, not _bears_out_new_label(with_id, fragment)
        if at_index is None:
            return self._latest, self._latest is not None and _has_stray_index(self._latest, fragment)
        if fragment.id and at_index.id:
            return at_index, not _bears_out_new_label(at_index, fragment)
        return at_index, not self._is_another(at_index, fragment)

    def _is_another(self, call: Call, fragment: _Fragment) -> bool:
        """Return whether a fragment begins another call, although neither its index nor its id says so."""
        is_complete = call.arguments.is_complete
        if not fragment.name:
            return is_complete and fragment.begins_arguments and bool(call.next_id or call.next_name)
        if not call.name or call.name + fragment.name in self._tool_names:
            return False
        if call.next_id and not fragment.id:
            return True
        if fragment.name == call.name:
            return is_complete and fragment.begins_arguments
        if is_complete or (call.arguments.has_text and fragment.begins_arguments):
            return True
        return call.name in self._tool_names and fragment.name in self._tool_names

    def _begin(self, fragment: _Fragment, earlier: Call | None) -> Call:
        call = Call(len(self.calls), fragment.position)
        self.calls.append(call)
        self.memory_bytes += _CALL_BYTES
        if earlier and fragment.position in (None, earlier.index):
            if fragment.id and (fragment.id, fragment.name) == (earlier.id, earlier.name):
                call.may_repeat = earlier.number
            if not fragment.id:
                self._set_id(call, earlier.next_id)
            if not fragment.name:
                call.name = earlier.next_name
            earlier.next_id = earlier.next_name = ""
        if fragment.position is not None:
            self._by_index[fragment.position] = call
        return call

    def _add(self, call: Call, fragment: _Fragment) -> None:
        if fragment.position is not None and fragment.position == call.index:
            self._by_index[fragment.position] = call
        if fragment.text:
            call.next_id = call.next_name = ""
        elif fragment.name and call.arguments.is_complete:
            call.next_name = fragment.name
        if not call.id:
            self._set_id(call, fragment.id)
        elif fragment.id and fragment.id != call.id and not fragment.text:
            call.next_id = fragment.id
            self.memory_bytes += len(fragment.id)
        if fragment.name:
            self._add_name(call, fragment.name)
        if fragment.is_free_text:
            call.arguments.has_text = call.arguments.has_text or bool(fragment.text)
        elif fragment.text:
            if call.arguments.is_complete and fragment.begins_arguments:
                call.began_again = True
            call.arguments.add(fragment.text)

    def _set_id(self, call: Call, call_id: str) -> None:
        if call_id:
            call.id = call_id
            self._by_id[call_id] = call
            self.memory_bytes += len(call_id)

    def _add_name(self, call: Call, piece: str) -> None:
        """Take a name that is repeated, that is given again with more of it, or that is continued."""
        if call.name and len(call.name) + len(piece) > 2 * _MAX_JOINED_NAME_CHARACTERS:
            raise malformed_reply()
        name = call.name + piece
        if piece.startswith(call.name) and (piece in self._tool_names or name not in self._tool_names):
            name = piece
        self.memory_bytes += len(name) - len(call.name)
        call.name = name


def _fragment_of(tool_call: Json) -> _Fragment:
    is_custom = "custom" in tool_call and not tool_call.get("function")
    body = tool_call["custom"] if is_custom else tool_call.get("function", {})
    text = body.get("input" if is_custom else "arguments", "")
    if not isinstance(text, str):  # Arguments that come as an object are complete.
        text = "{}"
    call_id = tool_call.get("id", "")
    if call_id in _MISSING_IDS:
        call_id = ""
    return _Fragment(tool_call.get("index"), call_id, body.get("name", ""), text, is_custom)


def _bears_out_new_label(call: Call, fragment: _Fragment) -> bool:
    """Return whether a fragment begins a call, when just one of its id and its index is new."""
    if not fragment.name:
        return call.arguments.is_complete and fragment.begins_arguments
    if not call.name:
        return False
    if fragment.name != call.name:
        return True
    if fragment.text and not call.arguments.has_text:
        return fragment.id != call.id and (fragment.is_free_text or is_complete_json(fragment.text))
    return fragment.may_be_first


def _has_stray_index(latest: Call, fragment: _Fragment) -> bool:
    """Return whether a fragment continues the latest call, although no call has its index or its id."""
    if fragment.text and not fragment.name and not latest.arguments.has_text:
        return True
    if fragment.id and fragment.may_be_first:
        return False
    if fragment.name:
        lacks_an_id = bool(latest.id and fragment.text)  # A new call would have one, as the latest has.
        may_continue = lacks_an_id or not fragment.may_be_first
        return fragment.name == latest.name and may_continue and not latest.arguments.is_complete
    return not fragment.text or not latest.arguments.is_complete
