"""Finding the leading text that many tenants send, from keyed digests. Nothing here makes a text public."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from hashlib import blake2b

from msgspec import Struct

from cachewall.dialects.base import Opening
from cachewall.state.exposure import ExposureLog, OpeningRecord
from cachewall.state.records import day_of
from cachewall.walls.keyring import Keyring

LEAST_TENANTS = 3

_LEAST_CHARACTERS = 128
_MAX_CHARACTERS = 2**18
_GROWTH = 1.05  # from one digest's length of text to the next
_SLOTS = 8  # for the openings of one tenant on one model
_MAX_NOTED_PER_DAY = 32  # of one tenant on one model, in one process

TenantsOpening = tuple[str, OpeningRecord]


class LeadingText(Struct, frozen=True):
    """The first text of a prompt, as its tenant sent it."""

    role: str
    text: str


class CommonPrefix(Struct, frozen=True):
    """A leading text that several tenants send."""

    digest: str
    characters: int
    tokens: int
    tenants: list[str]
    role: str
    has_tools: bool


def leading_text(opening: Opening) -> LeadingText | None:
    """Return a prompt's system text or else its first turn, if that is long enough to matter."""
    text = opening.system_text or opening.first_turn
    if len(text) < _LEAST_CHARACTERS:
        return None
    return LeadingText("system" if opening.system_text else "user", text[:_MAX_CHARACTERS])


class Openings:
    """Records each of a tenant's first few leading texts once a day."""

    def __init__(self, log: ExposureLog) -> None:
        self._log = log
        self._day = ""
        self._noted: set[int] = set()
        self._counts: Counter[tuple[str, str]] = Counter()  # by tenant and model

    def is_new(self, tenant: str, model: str, leading: LeadingText) -> bool:
        """Return whether a text is still to be recorded today, and take it as recorded from now on."""
        today = day_of(time.time())
        if today != self._day:
            self._day = today
            self._noted.clear()
            self._counts.clear()
        key = hash((tenant, model, leading.text[:_LEAST_CHARACTERS], len(leading.text).bit_length()))
        if key in self._noted or self._counts[tenant, model] >= _MAX_NOTED_PER_DAY:
            return False
        self._noted.add(key)
        self._counts[tenant, model] += 1
        return True

    def record(
        self,
        keyring: Keyring,
        tenant: str,
        model: str,
        leading: LeadingText,
        tokens_per_byte: float,
        *,
        has_tools: bool,
    ) -> None:
        """Store the digests of a text's prefixes."""
        text = leading.text.rstrip()
        hasher = blake2b(keyring.derive("opening/1", leading.role), digest_size=6)
        digests = []
        start = 0
        for end in _lengths_up_to(len(text)):
            hasher.update(text[start:end].encode())
            digests.append(hasher.hexdigest())
            start = end
        tokens = round(len(text.encode()) * tokens_per_byte)
        opening = OpeningRecord(time.time(), leading.role, len(text), tokens, has_tools, digests)
        # A system text is not pushed out by the many first turns that a tenant may have.
        slot = int(digests[0], 16) % _SLOTS if leading.role == "system" else _SLOTS + int(digests[0], 16) % 2
        self._log.put_opening(model, tenant, slot, opening)


def common_prefixes(openings: Sequence[TenantsOpening]) -> list[CommonPrefix]:
    """Return the longest text that each group of three or more tenants has in common, the costliest first."""
    found = _common_beyond(openings, depth=0)
    return sorted(found, key=lambda prefix: (-prefix.tokens * (len(prefix.tenants) - 1), prefix.digest))


def _common_beyond(openings: Sequence[TenantsOpening], depth: int) -> Iterator[CommonPrefix]:
    """Yield the common prefixes of openings that agree in their first `depth` digests."""
    groups = defaultdict(list)
    for tenant, opening in openings:
        if depth < len(opening.digests):
            groups[opening.digests[depth]].append((tenant, opening))
    for digest, group in groups.items():
        tenants = sorted({tenant for tenant, _ in group})
        if len(tenants) < LEAST_TENANTS:
            continue
        longer_prefixes = list(_common_beyond(group, depth + 1))
        yield from longer_prefixes
        if all(len(longer.tenants) < len(tenants) for longer in longer_prefixes):
            _, opening = group[0]
            characters = _lengths_up_to(opening.characters)[depth]
            tokens = round(opening.tokens * characters / max(1, opening.characters))
            has_tools = any(each.has_tools for _, each in group)
            yield CommonPrefix(digest, characters, tokens, tenants, opening.role, has_tools)


def _lengths_up_to(characters: int) -> list[int]:
    """Return the lengths of the prefixes that get a digest. Stored openings are read by this very rule."""
    lengths = []
    length = _LEAST_CHARACTERS
    while length < characters:
        lengths.append(length)
        length = int(length * _GROWTH)
    return [*lengths, characters]
