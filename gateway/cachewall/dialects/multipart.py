"""Forms that carry one file (`multipart/form-data`): reading one as it arrives, and writing one."""

import logging
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from cachewall.dialects.json_values import Json
from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.long_job import checkpoint

PIECE_BYTES = 16 * 1024  # Parsing this much is short work, whatever it holds.

_FILE_FIELD = "file"
_MAX_PARTS = 256
_MAX_HEAD_BYTES = 8192  # of one part
_MAX_FILENAME_CHARACTERS = 500
_DEFAULT_MEDIA_TYPE = "application/octet-stream"
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}", re.ASCII)
_NESTED_NAME = re.compile(r"([^\[\]]+)\[([^\[\]]*)\]")  # as in `include[]` and `expires_after[seconds]`

logging.getLogger("python_multipart.multipart").disabled = True  # It would log what a tenant sent.


class FormFile(NamedTuple):
    """A form's file. It has no `data` if that is too large to keep in memory."""

    name: str
    media_type: str
    data: bytes = b""


class FormReader:
    """Reads a form a piece at a time. It keeps the fields, and hands the file's bytes on. Raises `ApiError`."""

    def __init__(self, content_type: str, max_field_bytes: int) -> None:
        media_type, options = parse_options_header(content_type)
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise invalid("This route takes a form, as multipart/form-data with a boundary.")
        self._fields: Json = {}
        self._field_bytes_left = max_field_bytes
        self._parts = 0
        self._head = bytearray()
        self._name = ""
        self._value = bytearray()
        self._file_pieces: list[bytes] = []
        self._is_in_file = False
        self._has_ended = False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._add_to_head,
                    "on_header_value": self._add_to_head,
                    "on_header_end": lambda: self._add_to_head(b"\n", 0, 1),
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._add_to_part,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )
        except FormParserError:
            raise _malformed() from None

    def feed(self, data: bytes) -> bytes:
        """Read the next bytes of the form, and return those of the file among them."""
        try:
            self._parser.write(data)
        except FormParserError:
            raise _malformed() from None
        pieces, self._file_pieces = self._file_pieces, []
        return b"".join(pieces)

    def finish(self) -> Json:
        """Return the fields. `file` is a `FormFile` with no data, and `stream` is a boolean."""
        if not self._has_ended:
            raise _malformed()
        stream = str(self._fields.get("stream")).lower()
        if stream in ("true", "false"):
            self._fields["stream"] = stream == "true"
        return self._fields

    def _add_to_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _MAX_HEAD_BYTES:
            raise _malformed()

    def _begin_part(self) -> None:
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise invalid(f"The form has more than {_MAX_PARTS} fields.")
        _, options = parse_options_header(self._header(b"content-disposition"))
        self._name = options.get(b"name", b"").decode(errors="replace")
        self._is_in_file = self._name == _FILE_FIELD and b"filename" in options
        if self._name == _FILE_FIELD and _FILE_FIELD in self._fields:
            raise invalid("The form has more than one `file`.", _FILE_FIELD)
        if self._is_in_file:
            media_type = _plain_media_type(self._header(b"content-type"))
            self._fields[_FILE_FIELD] = FormFile(_plain_filename(options[b"filename"]), media_type)
        self._head.clear()

    def _header(self, name: bytes) -> bytes:
        for line in bytes(self._head).split(b"\n"):
            if line.lower().startswith(name):
                return line[len(name) :].strip()
        return b""

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        if self._is_in_file:
            self._file_pieces.append(data[start:end])
            return
        self._field_bytes_left -= end - start
        if self._field_bytes_left < 0:
            raise ApiError("too_large", "The form's fields are too large. A file goes in `file`, with a filename.")
        self._value += data[start:end]

    def _end_part(self) -> None:
        if self._is_in_file:
            return
        try:
            _put_field(self._fields, self._name, self._value.decode())
        except UnicodeError:
            raise invalid("A field of the form is not UTF-8 text.") from None
        self._value.clear()

    def _end(self) -> None:
        self._has_ended = True


class FormFrame(NamedTuple):
    """All of a form but the bytes of its file, which go between `start` and `end`."""

    content_type: str
    start: bytes
    end: bytes


def parse_form(content_type: str, body: bytes) -> Json:
    """Return the fields of a whole form, with the file's data. Raises `ApiError`."""
    reader = FormReader(content_type, max_field_bytes=len(body))
    pieces = []
    for start in range(0, len(body), PIECE_BYTES):
        checkpoint()
        pieces.append(reader.feed(body[start : start + PIECE_BYTES]))
    fields = reader.finish()
    if isinstance(fields.get(_FILE_FIELD), FormFile):
        fields[_FILE_FIELD] = fields[_FILE_FIELD]._replace(data=b"".join(pieces))
    return fields


def frame_of(fields: Json) -> FormFrame:
    """Write a form around its `file`. The boundary is random, so no file can hold it."""
    boundary = secrets.token_hex(16)
    file: FormFile = fields[_FILE_FIELD]
    opening = f"--{boundary}\r\nContent-Disposition: form-data; name="
    parts = [f'{opening}"{_quoted(name)}"\r\n\r\n{value}\r\n' for name, value in _flattened(fields)]
    parts.append(f'{opening}"file"; filename="{_quoted(file.name)}"\r\nContent-Type: {file.media_type}\r\n\r\n')
    content_type = f"multipart/form-data; boundary={boundary}"
    return FormFrame(content_type, "".join(parts).encode(), f"\r\n--{boundary}--\r\n".encode())


def _put_field(fields: Json, name: str, value: str) -> None:
    """Add a field. A name that is repeated or ends in `[]` makes a list, and one that ends in `[KEY]` an object."""
    key = ""
    nested = _NESTED_NAME.fullmatch(name)
    if nested:
        name, key = nested.groups()
    earlier = fields.get(name)
    if key and isinstance(earlier, dict | None):
        fields[name] = {**(earlier or {}), key: value}
    elif key or isinstance(earlier, dict | FormFile):
        raise invalid("The form has one field in two forms.")
    elif isinstance(earlier, list):
        fields[name] = [*earlier, value]
    elif earlier is not None:
        fields[name] = [earlier, value]
    elif nested:
        fields[name] = [value]
    else:
        fields[name] = value


def _flattened(fields: Json) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, list):
            yield from ((f"{name}[]", str(item)) for item in value)
        elif isinstance(value, dict):
            yield from ((f"{name}[{key}]", str(item)) for key, item in value.items())
        elif isinstance(value, bool):
            yield name, str(value).lower()
        elif value is not None and not isinstance(value, FormFile):
            yield name, str(value)


def _plain_filename(raw_name: bytes) -> str:
    """Return the end of a file's name, without control characters."""
    name = raw_name.decode(errors="replace")[-_MAX_FILENAME_CHARACTERS:]
    return "".join(character for character in name if character >= " ") or "upload"


def _plain_media_type(content_type: bytes) -> str:
    """Return a file's media type without its parameters, or the default if it has none that can be passed on."""
    match = _MEDIA_TYPE.match(content_type.decode("latin-1"))
    if match is None:
        return _DEFAULT_MEDIA_TYPE
    return match[0]


def _quoted(name: str) -> str:
    return name.replace("\\", "\\\\").replace('"', "%22")


def _malformed() -> ApiError:
    return invalid("The request body is not a whole form in multipart/form-data.")
