"""Reading the tool calls in a model's answer. Each is read on its own, and all else is content."""

import json
import re
import secrets
from typing import Any

from cachewall_backend.api.lenient_json import LenientReader
from cachewall_backend.api.tag_scanner import TagScanner
from cachewall_backend.api.tools import CUSTOM_ARGUMENT, CallableTools, Json

# This runs on the event loop, and each of these failures can cost a pass over the whole text.
_MAX_UNREADABLE_CALLS = 64  # What follows that many is content.
_MAX_STRICT_FAILURES = 64  # After that many, only the lenient reader is tried.

_DECODER = json.JSONDecoder()
_BARE_OPENERS = ('{"name"', "{'name'", '{"type": "function"')
_SPACES = re.compile(r"\s*")
_FENCE = re.compile(r"\s*+```(?:json)?\s*")
_BEFORE_CALL = re.compile(r"\s*(?:\[\s*)?")
_AFTER_CALL = re.compile(r"[\s}\],;]*")
_NAME_BEFORE_ARGUMENTS = re.compile(r"([\w.-]{1,256}+)(?:\[CALL_ID\]\w*+)?(?:\[ARGS\])?\s*+(?=\{)")  # Mistral's
_ARGUMENT_KEYS = ("arguments", "parameters")


class ToolCallParser:
    """Splits one choice's answer into content and calls.

    Content passes as it comes until a call may have begun. The rest is read when the choice ends.
    """

    def __init__(self, tools: CallableTools) -> None:
        self.calls: list[Json] = []  # set by `finish`
        self._tools = tools
        self._scanner = TagScanner(_openers_in_text(tools))
        self._leading: list[str] | None = []  # the text so far, until it shows whether it begins with a call
        self._leading_marks = ""  # that text without its white space
        self._held: list[str] | None = None  # the text since a call may have begun
        self._has_content = False

    def push(self, text: str) -> str:
        """Add generated text, and return the part that is now known to be content."""
        if self._leading is not None:
            text = self._read_start(self._leading, text)
        if self._held is not None:
            self._held.append(text)
            return ""
        content = self._scanner.push(text)
        if content:
            self._has_content = True
        if self._scanner.rest is not None:
            self._held = [self._scanner.rest]
        return content

    def finish(self, *, is_whole: bool) -> str:
        """Read the calls, and return the rest of the content. `is_whole` says that the reply was not cut off."""
        unsent = self._scanner.held() + "".join(self._leading or self._held or ())
        if self._held is None:
            return unsent
        reader = _CallReader(unsent, self._tools, is_whole=is_whole, follows_content=self._has_content)
        reader.read()
        if not reader.calls:
            return unsent
        self.calls = reader.calls if self._tools.parallel else reader.calls[:1]
        texts = [text.strip() for text in reader.texts if text.strip()]
        if texts and self._has_content:
            texts.insert(0, "")
        return "\n".join(texts)

    def _read_start(self, leading: list[str], text: str) -> str:
        """Decide whether the answer begins with a call, and then return all its text so far."""
        openers: tuple[str, ...] = (self._tools.format.opener,)
        if self._tools.format.bare_json:
            openers += ("{", "[{")
        leading.append(text)
        self._leading_marks += "".join(text.split())
        if self._leading_marks.startswith(openers):
            self._held = []
        elif any(opener.startswith(self._leading_marks) for opener in openers):
            return ""
        self._leading = None
        return "".join(leading)


class _CallReader:
    """Splits a text that begins where a call may into calls, and the texts around them."""

    def __init__(self, text: str, tools: CallableTools, *, is_whole: bool, follows_content: bool) -> None:
        self.calls: list[Json] = []
        self.texts: list[str] = []
        self._text = text
        self._tools = tools
        self._is_whole = is_whole
        self._follows_text = follows_content  # Something other than calls came before the present position.
        self._position = 0
        self._text_start = 0  # of what has become neither a call nor one of `texts`
        self._in_tags = False  # An opener has said that what follows is a call.
        self._in_fence = False  # of Markdown
        self._unreadable_calls = 0
        self._strict_failures = 0
        self._next_tag_index = -1
        self._tag = _any_of(tools.format.opener, tools.format.closer)
        self._opener_in_text = _any_of(tools.format.opener, *_openers_in_text(tools))
        self._opener_after_flaw = _any_of(tools.format.opener, tools.format.closer, *_BARE_OPENERS)

    def read(self) -> None:
        """Fill `calls` and `texts`."""
        self._skip(_SPACES)
        while self._position < len(self._text) and self._unreadable_calls < _MAX_UNREADABLE_CALLS:
            start = self._position
            call = self._read_call()
            if call is None:
                self._unreadable_calls += 1
                self._follows_text = True
                self._position = max(self._position, start + 1)
                self._go_to(self._opener_after_flaw if self._in_tags else self._opener_in_text)
                continue
            self.calls.append(call)
            self.texts.append(self._text[self._text_start : start])
            self._skip(_AFTER_CALL)
            if self._in_fence and self._skip(_FENCE):
                self._in_fence = False
            was_closed = self._take_closer()
            self._text_start = self._position
            if was_closed:
                self._go_to(self._opener_in_text)
        self.texts.append(self._text[self._text_start :])

    def _read_call(self) -> Json | None:
        """Read the call at the present position, with its opener. Returns None if there is no sound one."""
        has_opener = self._take(self._tools.format.opener)
        if has_opener:
            self._in_tags = True
            self._in_fence = self._skip(_FENCE) is not None
        self._skip(_BEFORE_CALL)
        named = self._skip(_NAME_BEFORE_ARGUMENTS) if has_opener else None
        if not self._text.startswith("{", self._position):
            self._in_tags = has_opener  # Other text ends a run of calls.
            return None
        try:
            value: Json = self._read_object()
            if named:
                return _to_openai_call({"name": named[1], "arguments": value}, self._tools)
            if isinstance(value.get("function"), dict):
                value = value["function"]
            if self._in_tags or self._is_bare_call(value):
                return _to_openai_call(value, self._tools)
        except (ValueError, RecursionError):
            return None
        return None

    def _read_object(self) -> Any:
        """Read valid JSON wherever it ends, since its strings may quote tags, and other JSON up to the next tag."""
        if self._strict_failures < _MAX_STRICT_FAILURES:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError):
                self._strict_failures += 1
            else:
                return value
        end = self._find_next_tag()
        reader = LenientReader(self._text, self._position, end, is_whole=self._is_whole or end < len(self._text))
        try:
            return reader.value()
        finally:
            self._position = reader.position

    def _find_next_tag(self) -> int:
        """Return the index of the next tag, or the length of the text if there is none."""
        if self._next_tag_index < self._position:
            tag = self._tag.search(self._text, self._position)
            self._next_tag_index = tag.start() if tag else len(self._text)
        return self._next_tag_index

    def _is_bare_call(self, value: Json) -> bool:
        """Return whether an object that no tag announces is a call, and not just JSON that the answer has."""
        has_arguments = any(key in value for key in _ARGUMENT_KEYS)
        if isinstance(value.get("name"), str) and value["name"] in self._tools.names:
            return has_arguments or (len(value) == 1 and not self._tools.beside_json)
        return has_arguments and not self._follows_text and not self._tools.beside_json

    def _go_to(self, opener: re.Pattern[str]) -> None:
        """Move to where the next call may begin."""
        match = opener.search(self._text, self._position)
        self._position = match.start() if match else len(self._text)
        if self._take_closer():
            self._go_to(self._opener_in_text)

    def _take_closer(self) -> bool:
        if not self._tools.format.closer or not self._take(self._tools.format.closer):
            return False
        self._in_tags = False
        return True

    def _take(self, tag: str) -> bool:
        if not self._text.startswith(tag, self._position):
            return False
        self._position += len(tag)
        return True

    def _skip(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match


def _openers_in_text(tools: CallableTools) -> tuple[str, ...]:
    """Return the strings with which a call may begin after other text."""
    if tools.only_at_start:
        return ()
    if tools.format.bare_json:
        return (tools.format.opener, *_BARE_OPENERS)
    return (tools.format.opener,)


def _any_of(*strings: str) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(string) for string in strings if string))


def _to_openai_call(call: Json, tools: CallableTools) -> Json:
    """Return a call as the API has it, or raise `ValueError`."""
    name = call.get("name")
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError("the call has no name")
    call_id = secrets.token_hex(5)[:9]  # Mistral's template takes only ids of nine letters and digits.
    if name in tools.custom_names:
        return {"id": call_id, "type": "custom", "custom": {"name": name, "input": _input_of(call)}}
    arguments = json.dumps(_arguments_of(call), allow_nan=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _input_of(call: Json) -> str:
    """Return the text of a call to a custom tool. Any other arguments are kept as JSON, for the client to judge."""
    arguments = _arguments_of(call)
    if isinstance(arguments, dict) and arguments.keys() == {CUSTOM_ARGUMENT}:
        arguments = arguments[CUSTOM_ARGUMENT]
    if isinstance(arguments, str):
        return arguments.encode(errors="replace").decode()  # An escape may have made half a surrogate pair.
    return json.dumps(arguments, allow_nan=False)


def _arguments_of(call: Json) -> Any:
    """Return a call's arguments, even if they are JSON in a string, or stand beside its name."""
    key = next((key for key in _ARGUMENT_KEYS if key in call), None)
    if key is None:
        return {field: value for field, value in call.items() if field not in ("name", "id") and value != "function"}
    arguments = call[key]
    if arguments in (None, ""):
        return {}
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        return LenientReader(arguments, 0, len(arguments), is_whole=True).value()
    return arguments
