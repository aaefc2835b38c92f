"""Reading the key, the user and the tags that a request's usage is counted under."""

from hashlib import sha256

from cachewall.proxy.downstream import Downstream
from cachewall.tenants.authenticator import Caller
from cachewall_wire.errors import invalid

TAGS_HEADER = "x-cachewall-tags"

_TOKEN_LABEL = "(token)"  # in place of a key's name, for a request with a JWT
_MAX_TAGS = 10
_MAX_TAG_CHARACTERS = 64
_MAX_USER_CHARACTERS = 128
_DIGEST_CHARACTERS = 16


def key_label(caller: Caller) -> str:
    """Return what the ledger calls the caller's credential."""
    return caller.key.label if caller.key else _TOKEN_LABEL


def user_label(caller: Caller, named_user: str | None) -> str | None:
    """Return the subject of the caller's token, or else the user that the request names. A long one ends in a hash."""
    user = caller.subject[1] if caller.subject else named_user
    if not user:
        return None
    shown = user[:_MAX_USER_CHARACTERS]
    if shown == user and user.isprintable():
        return user
    digest = sha256(user.encode(errors="replace")).hexdigest()[:_DIGEST_CHARACTERS]
    start = "".join(filter(str.isprintable, shown[: -_DIGEST_CHARACTERS - 1]))
    return f"{start}~{digest}"


def read_tags(client: Downstream) -> tuple[str, ...]:
    """Return the tags in the request's header. Raises `ApiError` if there are too many, or one is not a short text."""
    header = client.header(TAGS_HEADER)
    if not header:
        return ()
    try:
        text = header.encode("latin-1").decode()
    except UnicodeDecodeError:
        raise invalid(f"The header {TAGS_HEADER} must be UTF-8.") from None
    tags = tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    if len(tags) > _MAX_TAGS or any(len(tag) > _MAX_TAG_CHARACTERS or not tag.isprintable() for tag in tags):
        raise invalid(
            f"The header {TAGS_HEADER} takes up to {_MAX_TAGS} tags with commas between them, "
            f"each of up to {_MAX_TAG_CHARACTERS} printable characters."
        )
    return tags
