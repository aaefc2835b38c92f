"""What happens to the text, media and ids that rebuilders come upon, in a request and in a reply."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from cachewall.dialects.json_values import Json
from cachewall.dialects.media import MediaKind, MediaPart, url_has_scheme
from cachewall.dialects.reasoning_state import ReasoningState
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.field_names import is_hidden_in_output
from cachewall.walls.ownership import Origin, Sealer, WrongReplicaError, not_found
from cachewall.walls.redaction import Redactor, SensitiveTextError
from cachewall_wire.errors import ApiError

DROP: Any = object()  # A visitor returns this to have the field left out.

_MAX_DROPPED_NAMES = 64
_MAX_DROPPED_KEY_CHARACTERS = 64


class Visitor:
    """The hooks that rebuilders call as they go through one message.

    A hook for a value returns what to put in its place. By default every value is kept, and a mistake in the message
    is the upstream's.
    """

    withheld: Collection[str] = ()  # keys, at any depth, that this upstream does not take
    allowed_types: Collection[str] = ()  # that the gateway does not know, and the operator has vouched for
    reads_text = False  # If not, `text` and `string` change nothing, and a rebuilder may skip them.
    has_unknown = False  # It has passed on a type or a field that the gateway does not know.

    def __init__(self) -> None:
        self.path: list[str | int] = []  # the keys and indexes that lead to the current value

    def text(self, value: str) -> str:
        """Handle text that a model reads or wrote."""
        return value

    def texts(self, values: list[str]) -> list[str]:
        """Handle each of many texts as `text` does."""
        return list(map(self.text, values))

    def string(self, value: str) -> str:
        """Handle a name, a setting, or an id that refers to nothing stored."""
        return value

    def provider_text(self, value: str) -> str:
        """Handle text that the provider may have written rather than the model, such as an error's."""
        return self.text(value)

    def signed_text(self, value: str) -> str:
        """Handle text that must not change."""
        return value

    def encrypted(self, value: str) -> str:
        """Handle `encrypted_content`, which only the account that made it can read."""
        return value

    def media(self, kind: MediaKind, value: str) -> str:
        """Handle an image, a sound, a video or a file."""
        return value

    def url(self, value: str) -> str:
        """Handle a URL that the upstream would fetch."""
        return value

    def hint(self, value: str) -> str:
        """Handle a value by which an upstream routes a request, or knows a user."""
        return value

    def owned_id(self, value: str) -> str:
        """Handle the id of a stored response or item, which a tenant only ever sees sealed."""
        return value

    def stored_id(self, value: str) -> str:
        """Handle the id of a file, a container or the like, which may have been made outside the gateway."""
        return value

    def item_id(self, value: str) -> str:
        """Handle the id of an item that is given in full."""
        return value

    def possible_id(self, value: str) -> str:
        """Handle an id in an unknown type, which may or may not name something stored."""
        return self.stored_id(value)

    def takes_unknown_type(self, type_name: str) -> bool:
        """Return whether an unknown type may pass where only listed ones are expected, as among a request's tools."""
        return True

    def hides_unknown_field(self, key: str, *, is_allowed: bool) -> bool:
        """Return whether a field of an unknown type is left out for its name."""
        return False

    def note_dropped(self, key: str) -> None:
        """Note that a field of the current object was left out."""

    def missing_field(self) -> None:
        """Handle a required field that is absent or null."""

    def unexpected_value(self, value: str, reason: str) -> str:
        """Handle a string that is not among those known. In a reply it is kept."""
        return value

    def unknown_type(self, value: Json, known_types: Collection[str]) -> Any:
        """Handle an object whose `type` cannot pass. In a reply an empty one keeps its place for later events."""
        if isinstance(value.get("type"), str):
            return {"type": value["type"]}
        return {}

    def refusal(self, reason: str, code: str = "invalid_request") -> ApiError:
        """Return the error for the current value. `reason` completes a sentence that starts with the field's name."""
        return malformed_reply()


class RecordingVisitor(Visitor):
    """Takes a mistake for the client's, and records the names of the fields that are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped: dict[str, None] = {}  # an ordered set of dotted names

    def note_dropped(self, key: str) -> None:
        """Record the field's dotted name, without the indexes of arrays."""
        if len(self.dropped) < _MAX_DROPPED_NAMES:
            parents = [step for step in self.path if isinstance(step, str)]
            dotted_name = ".".join([*parents, key[:_MAX_DROPPED_KEY_CHARACTERS]])
            self.dropped[dotted_name] = None

    def missing_field(self) -> None:
        """Refuse the request."""
        raise self.refusal("is required")

    def unexpected_value(self, value: str, reason: str) -> str:
        """Refuse the request."""
        raise self.refusal(reason)

    def unknown_type(self, value: Json, known_types: Collection[str]) -> Any:
        """Refuse the request, since leaving the object out would change the prompt."""
        self.path.append("type")
        raise self.refusal("must be one of " + ", ".join(known_types))

    def refusal(self, reason: str, code: str = "invalid_request") -> ApiError:
        """Return an error that names the current field."""
        field_name = self._field_name()
        return ApiError(code, f"`{field_name}` {reason}.", param=field_name)

    def _field_name(self) -> str:
        """Return the path to the current value, as in `messages[0].content`."""
        name = ""
        for step in self.path:
            if isinstance(step, int):
                name += f"[{step}]"
            else:
                name += f".{step}"
        return name.removeprefix(".")


class RequestVisitor(RecordingVisitor):
    """Redacts a request's text, opens its sealed ids and refuses what is not allowed. It records what it came upon."""

    def __init__(
        self,
        *,
        withheld: Collection[str],
        allowed_types: Collection[str],
        remote_urls: bool,
        dedicated: bool,
        redactor: Redactor | None,
        sealer: Sealer,
        account: bytes,
        hint: Callable[[str], str] | None,
        reasoning: ReasoningState,
    ) -> None:
        super().__init__()
        self.withheld = withheld
        self.allowed_types = allowed_types
        self.reads_text = redactor is not None
        self._remote_urls = remote_urls
        self._dedicated = dedicated
        self._redactor = redactor
        self._sealer = sealer
        self._account = account
        self._derive_hint = hint
        self._reasoning = reasoning

        self.injected: list[str] = []  # what the gateway put in, which the tenant must not see again
        self.given_ids: dict[str, str] = {}  # the sealed ids of files and the like, by the upstream's
        self.media_parts: list[MediaPart] = []
        self.reasoning_texts: list[str] = []  # what an engine reads out of `encrypted_content`
        self.unreadable_bytes = 0  # of `encrypted_content` that only the provider can read
        self.stored_objects = 0  # files and the like, whose size is not known
        self.refers_to_stored = False  # It refers to something stored, whose size the body does not show.
        self.account_bound = False  # No other account can answer it.
        self.origin: Origin | None = None  # where what it refers to was made

    def text(self, value: str) -> str:
        """Redact the text, or refuse it if the policy says so."""
        if self._redactor is None:
            return value
        try:
            return self._redactor.apply(value)
        except SensitiveTextError as description:
            raise self.refusal(f"holds {description}, which this tenant's policy keeps out of prompts") from None

    def texts(self, values: list[str]) -> list[str]:
        """Redact many texts at once, which costs much less than one by one."""
        if self._redactor is not None:
            with suppress(SensitiveTextError):  # `text` will word the refusal.
                return self._redactor.apply_all(values)
        return super().texts(values)

    def string(self, value: str) -> str:
        """Redact a name as text, since it may reach the prompt too."""
        return self.text(value)

    def encrypted(self, value: str) -> str:
        """Pass on what is really encrypted. Where an engine only packs its reasoning, redact that as any other text."""
        self._note_reference()
        try:
            text = self._reasoning.unpack(value)
        except ValueError as error:
            raise self.refusal(str(error)) from None
        if text is None:
            self.unreadable_bytes += len(value)
            return value
        redacted = self.text(text)
        self.reasoning_texts.append(redacted)
        if redacted == text:
            return value
        return self._reasoning.pack(redacted)

    def media(self, kind: MediaKind, value: str) -> str:
        """Record the part, so that its tokens can be estimated."""
        self.media_parts.append(MediaPart(kind, value))
        return value

    def url(self, value: str) -> str:
        """Refuse a remote URL unless it is allowed. An engine would fetch it from inside the operator's network."""
        if self._remote_urls:
            if not url_has_scheme(value, "data:", "http://", "https://"):
                raise self.refusal("must be a data: URL or an http(s) URL")
        elif not url_has_scheme(value, "data:"):
            raise self.refusal("must be a data: URL on this model")
        return value

    def hint(self, value: str) -> str:
        """Replace the hint with one that can equal no other partition's. An observed tenant's stays as it is."""
        if self._derive_hint is None:
            return value
        derived = self._derive_hint(value)
        self.injected.append(derived)
        return derived

    def owned_id(self, value: str) -> str:
        """Return the upstream's id, or raise 404 if this one was not sealed for the tenant."""
        upstream_id = self.follow_reference(value)
        if upstream_id is None:
            raise not_found(self._field_name())
        return upstream_id

    def stored_id(self, value: str) -> str:
        """Return the upstream's id. One that is not sealed passes only on a dedicated account."""
        try:
            upstream_id = self.follow_reference(value)
        except WrongReplicaError as error:
            error.message = f"`{self._field_name()}` is on another upstream. Name this `model` when you upload it."
            raise
        if upstream_id is None and not self._dedicated:
            reason = "names a stored object that is not among your uploads, which needs a dedicated account"
            raise self.refusal(reason, "forbidden")
        if upstream_id:
            self.given_ids[upstream_id] = value
        self.stored_objects += 1
        return upstream_id or value

    def item_id(self, value: str) -> str:
        """Return the upstream's id, or drop one that is not the tenant's on this account.

        An upstream might look that id up, and the item does not need it.
        """
        unsealed = self._sealer.open(value)
        if unsealed is None or not unsealed.is_from(self._account):
            return DROP  # type: ignore[no-any-return]
        self.injected.append(unsealed.upstream_id)
        return unsealed.upstream_id or DROP

    def possible_id(self, value: str) -> str:
        """Return the upstream's id, or drop one that could name another tenant's object."""
        if self._sealer.open(value):
            return self.stored_id(value)
        if self._dedicated:
            return self.text(value)
        return DROP  # type: ignore[no-any-return]

    def takes_unknown_type(self, type_name: str) -> bool:
        """Take only what the operator allows, since a new tool may reach anything on the account."""
        return type_name in self.allowed_types

    def follow_reference(self, sealed_id: str) -> str | None:
        """Open an id, and bind the request to where its object was made. Returns None if it is not the tenant's."""
        unsealed = self._sealer.open(sealed_id)
        if unsealed and not unsealed.is_from(self._account):  # A tenant's own server can get any id sealed.
            raise WrongReplicaError(unsealed.origin)
        self._note_reference()
        if unsealed is None:
            return None
        if self.origin is None or self.path == ["previous_response_id"]:
            self.origin = unsealed.origin
        self.injected.append(unsealed.upstream_id)
        return unsealed.upstream_id

    def _note_reference(self) -> None:
        self.refers_to_stored = True
        self.account_bound = True


class ReplyVisitor(Visitor):
    """Scans a reply's text for canaries, and seals its ids."""

    reads_text = True

    def __init__(
        self,
        scanner: CanaryScanner,
        *,
        seal: Callable[[str], str],
        dedicated: bool,
        plain_reasoning: bool,
        allowed_types: Collection[str],
        hide_secrets: Callable[[str], str],
    ) -> None:
        super().__init__()
        self.allowed_types = allowed_types
        self._hide_secrets = hide_secrets
        self._scanner = scanner
        self._seal = seal
        self._dedicated = dedicated
        self._reasoning = ReasoningState(is_plain=plain_reasoning)

    def text(self, value: str) -> str:
        """Remove the partition's own canary, and raise at another's."""
        return self._scanner.whole(value)

    def provider_text(self, value: str) -> str:
        """Scan the text, and remove the account's key and ids and all that the gateway added."""
        return self._hide_secrets(self.text(value))

    def hides_unknown_field(self, key: str, *, is_allowed: bool) -> bool:
        """Hide what may tell of the cache and, unless the operator has allowed the type, of times or the account."""
        return is_hidden_in_output(key, is_allowed=is_allowed)

    def signed_text(self, value: str) -> str:
        """Raise at another partition's canary, and remove nothing."""
        return self._scanner.whole(value, signed=True)

    def encrypted(self, value: str) -> str:
        """Scan the reasoning inside, if the engine only packed it."""
        try:
            text = self._reasoning.unpack(value)
        except ValueError:
            raise malformed_reply() from None
        if text:
            self.signed_text(text)
        return value

    def hint(self, value: str) -> str:
        """Drop the hint, which is the gateway's and not what the tenant sent."""
        return DROP  # type: ignore[no-any-return]

    def owned_id(self, value: str) -> str:
        """Seal the id for the tenant."""
        return self._seal(value)

    def item_id(self, value: str) -> str:
        """Seal the id for the tenant."""
        return self._seal(value)

    def stored_id(self, value: str) -> str:
        """Seal the id, unless the account is dedicated and the tenant may use it there directly."""
        if self._dedicated:
            return value
        return self._seal(value)
