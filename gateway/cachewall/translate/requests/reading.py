"""What the three readers of requests share: checking the client's fields, and accounting for each one."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from cachewall.dialects.base import Dialect
from cachewall.dialects.conversations import SYSTEM_ROLES
from cachewall.dialects.extensions import WHEN_ALLOWED
from cachewall.dialects.json_values import Json, without
from cachewall.dialects.rebuilders import Rebuilder, object_of
from cachewall.dialects.visitors import RecordingVisitor
from cachewall.translate.requests.conversation import Content, Conversation, Reasoning, Text
from cachewall.translate.target import Target
from cachewall_wire.errors import ApiError, invalid

_MAX_NAME_CHARACTERS = 64


class _FieldNames(NamedTuple):
    """What one dialect calls the fields that a writer may have to name."""

    turns: str
    stop: str
    effort: str
    output_format: str


_FIELD_NAMES = {
    "chat": _FieldNames("messages", "stop", "reasoning_effort", "response_format"),
    "messages": _FieldNames("messages", "stop_sequences", "thinking", "output_config"),
    "responses": _FieldNames("input", "", "reasoning.effort", "text"),
}


class UntranslatableError(ApiError):
    """A request has something that the upstream's dialect cannot express, and that would be missed."""


class _CheckingVisitor(RecordingVisitor):
    """Checks a request's types and changes nothing. The walls act later, on its translation."""

    def owned_id(self, value: str) -> str:
        raise self.refusal("names a stored response, which a translated model does not keep; send the whole history")

    def stored_id(self, value: str) -> str:
        raise self.refusal("names a stored object, which a translated model cannot use; send its content")

    def possible_id(self, value: str) -> str:
        return value

    def takes_unknown_type(self, type_name: str) -> bool:
        return True  # The reader refuses it, or drops it if it is a tool.


@cache
def _schema_of(dialect: Dialect) -> Rebuilder:
    return object_of(dialect.request_fields, dialect.required)


class Reading:
    """One request that is being read, and what its translation leaves out."""

    def __init__(self, dialect: Dialect, fields: Json, target: Target) -> None:
        """Check `fields` as the dialect declares them. Raises `ApiError`."""
        self.dialect = dialect
        self.names = _FIELD_NAMES[dialect.name]
        self.target = target
        self._visitor = _CheckingVisitor()
        # What the operator has allowed is checked only in the upstream's dialect.
        allowed = [name for name in target.allow_fields if name in WHEN_ALLOWED or name not in dialect.request_fields]
        checked = _schema_of(dialect)(without(fields, *allowed), self._visitor)
        checked |= {name: fields.get(name) for name in allowed}
        self.fields: Json = {name: value for name, value in checked.items() if value is not None}
        self.conversation = Conversation()

    @property
    def dropped(self) -> Collection[str]:
        """The dotted names of what is left out."""
        return self._visitor.dropped

    def take(self, name: str) -> Any:
        """Return a top-level field, or None, and count it as translated."""
        return self.fields.pop(name, None)

    def drop(self, dotted_name: str) -> None:
        """Note that something is left out, whose loss does no harm."""
        self._visitor.note_dropped(dotted_name)

    def drop_others(self, place: str, value: Json, translated_keys: Collection[str]) -> None:
        """Note each field of an object that holds anything, and is not among those translated."""
        for key, element in value.items():
            if element and key not in translated_keys:
                self.drop(f"{place}.{key}")

    def refusal(self, param: str, what: str | None = None) -> UntranslatableError:
        """Return the error for a field, or for one type of thing in it, that has no counterpart."""
        subject = f"`{param}`" if what is None else f"`{what[:_MAX_NAME_CHARACTERS]}` in `{param}`"
        message = f"{subject} has no counterpart in {self.target.dialect.title}, to which this model is translated."
        return UntranslatableError("invalid_request", message, param=param)

    def required(self, value: Json, key: str, param: str) -> Any:
        """Return a field without which an object means nothing."""
        if value.get(key) is None:
            raise invalid(f"`{key}` is required in `{param}`.", param)
        return value[key]

    def add_content(self, role: str, parts: list[Content]) -> None:
        """Add the content of a message that has the client's `role`. A system message's media become the user's."""
        for part in parts:
            if role == "assistant":
                if not isinstance(part, Text):
                    raise self.refusal(self.names.turns, "an assistant's image or file")
                self.conversation.add("assistant", part)
            elif role in SYSTEM_ROLES and isinstance(part, Text):
                self.conversation.add_system(part.text)
            else:
                self.conversation.add("user", part)

    def add_reasoning(self, sealed: object, dotted_name: str) -> None:
        """Add reasoning that the gateway sealed for this upstream. Any other is dropped, as it would be refused."""
        state = self.target.seal.open(sealed, self.target.dialect.name)
        if state is None:
            self.conversation.lost_reasoning = True
            self.drop(dotted_name)
        else:
            self.conversation.add("assistant", Reasoning(state))
