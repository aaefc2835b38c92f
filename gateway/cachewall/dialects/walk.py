"""What happens to the text, media and ids that shapes come upon, on the way in and on the way out."""

from collections.abc import Callable, Collection
from typing import Any

from cachewall.dialects.media import MediaKind, MediaPart
from cachewall.dialects.reasoning_state import ReasoningState
from cachewall.walls.canary import Screen
from cachewall.walls.ownership import ElsewhereError, Place, Sealer, not_found
from cachewall.walls.redaction import Redactor, SensitiveTextError
from cachewall_wire.errors import ApiError

DROP: Any = object()  # from a hook: leave the field out

_MAX_DROPPED = 64


class Walk:
    withheld: Collection[str] = ()  # keys, at any depth, that this upstream does not take
    reads_text = False

    def __init__(self) -> None:
        self.path: list[str | int] = []

    def drop(self, key: str) -> None:
        pass

    def missing(self) -> None:
        pass

    def refuse(self, reason: str, code: str = "invalid_request") -> ApiError:
        return garbled()

    def unknown_type(self, value: dict[str, Any], known: Collection[str]) -> Any:
        """In a reply, its place is kept, since later events count on it."""
        return {"type": value["type"]} if isinstance(value.get("type"), str) else {}

    def unexpected(self, value: str, reason: str) -> str:
        """Handle a value that is not among those known. In a reply it is kept."""
        return value

    def media(self, kind: MediaKind, value: str) -> str:
        return value

    def keep(self, value: str) -> str:
        return value

    text = string = signed = encrypted = url = hint = owned = stored = label = keep


class RequestWalk(Walk):
    def __init__(
        self,
        *,
        withheld: Collection[str],
        remote_urls: bool,
        dedicated: bool,
        redactor: Redactor | None,
        sealer: Sealer,
        account: bytes,
        hint: Callable[[str], str],
        reasoning: ReasoningState,
    ) -> None:
        super().__init__()
        self.withheld = withheld
        self.reads_text = redactor is not None
        self._remote_urls = remote_urls
        self._dedicated = dedicated
        self._redactor = redactor
        self._sealer = sealer
        self._account = account
        self._hint = hint
        self.dropped: dict[str, None] = {}  # an ordered set of dotted names
        self.injected: list[str] = []
        self._reasoning = reasoning
        self.media_parts: list[MediaPart] = []
        self.reasoning_texts: list[str] = []  # what an engine reads out of `encrypted_content`
        self.unreadable_bytes = 0  # of `encrypted_content` that only the provider can read
        self.stored_objects = 0  # files and the like, whose size is not known
        self.refers = False  # to something stored, whose size the body does not show
        self.account_bound = False
        self.place: Place | None = None  # where what it refers to was made

    def drop(self, key: str) -> None:
        if len(self.dropped) < _MAX_DROPPED:
            self.dropped[".".join([*(part for part in self.path if isinstance(part, str)), key[:64]])] = None

    def missing(self) -> None:
        raise self.refuse("is required")

    def refuse(self, reason: str, code: str = "invalid_request") -> ApiError:
        return ApiError(code, f"`{self._where()}` {reason}.", param=self._where())

    def unknown_type(self, value: dict[str, Any], known: Collection[str]) -> Any:
        """Leaving it out would change the prompt."""
        self.path.append("type")
        raise self.refuse("must be one of " + ", ".join(known))

    def text(self, value: str) -> str:
        try:
            return self._redactor.apply(value) if self._redactor else value
        except SensitiveTextError as found:
            raise self.refuse(f"holds {found}, which this tenant's policy keeps out of prompts") from None

    string = text

    def unexpected(self, value: str, reason: str) -> str:
        raise self.refuse(reason)

    def encrypted(self, value: str) -> str:
        """Where an engine only packs its reasoning, that is prompt text like any other."""
        self.account_bound = self.refers = True
        try:
            text = self._reasoning.unpack(value)
        except ValueError as error:
            raise self.refuse(str(error)) from None
        if text is None:
            self.unreadable_bytes += len(value)
            return value
        self.reasoning_texts.append(redacted := self.text(text))
        return value if redacted == text else self._reasoning.pack(redacted)

    def media(self, kind: MediaKind, value: str) -> str:
        self.media_parts.append(MediaPart(kind, value))
        return value

    def url(self, value: str) -> str:
        """A self-hosted engine would fetch a remote URL from inside the operator's network."""
        if not value[:8].lower().startswith(("data:", "http://", "https://") if self._remote_urls else "data:"):
            raise self.refuse("must be a data: URL" + (" or an http(s) URL" if self._remote_urls else " on this model"))
        return value

    def hint(self, value: str) -> str:
        self.injected.append(self._hint(value))
        return self.injected[-1]

    def owned(self, value: str) -> str:
        if (opened := self._open(value, pin=True)) is None:
            raise not_found(self._where())
        return opened

    def stored(self, value: str) -> str:
        if (opened := self._open(value, pin=True)) is None and not self._dedicated:
            raise self.refuse("names a stored object, which needs a dedicated account", "forbidden")
        self.stored_objects += 1
        return opened or value

    def label(self, value: str) -> str:
        """An upstream might look up an id that is not the tenant's, and the item does not need it."""
        return self._open(value, pin=False) or DROP

    def prefer_place_of(self, value: object) -> None:
        if isinstance(value, str):
            self._open(value, pin=True)

    def _open(self, value: str, *, pin: bool) -> str | None:
        opened = self._sealer.open(value)
        if opened and not opened.place.startswith(self._account):  # A tenant's own server can get any id sealed.
            if pin:
                raise ElsewhereError(opened.place)
            return None
        if pin:
            self.account_bound = self.refers = True
            if opened and (self.place is None or self.path == ["previous_response_id"]):
                self.place = opened.place
        if opened:
            self.injected.append(opened.upstream_id)
        return opened.upstream_id if opened else None

    def _where(self) -> str:
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)[1:]


class ReplyWalk(Walk):
    reads_text = True

    def __init__(
        self, screen: Screen, seal: Callable[[str], str], *, dedicated: bool, plain_reasoning: bool = False
    ) -> None:
        super().__init__()
        self._plain_reasoning = plain_reasoning
        self._screen = screen
        self._seal = seal
        self._dedicated = dedicated

    def text(self, value: str) -> str:
        return self._screen.whole(value)

    def signed(self, value: str) -> str:
        return self._screen.whole(value, signed=True)

    def encrypted(self, value: str) -> str:
        try:
            text = ReasoningState(is_plain=self._plain_reasoning).unpack(value)
        except ValueError:
            raise garbled() from None
        self.signed(text or "")
        return value

    def hint(self, value: str) -> str:
        return DROP  # type: ignore[no-any-return]

    def owned(self, value: str) -> str:
        return self._seal(value)

    label = owned

    def stored(self, value: str) -> str:
        return value if self._dedicated else self._seal(value)


def garbled() -> ApiError:
    return ApiError("upstream_error", "The upstream sent a reply that could not be read.").because(
        "its reply is not in the form of this API; check the URL and `kind`"
    )
