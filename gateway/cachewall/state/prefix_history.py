"""Which prefixes each partition has sent, as keyed digests, in a store that all processes share.

An *entry* stands for one digest in one period of time, and the store has the two earliest times at which it was sent in
that period. So a request can tell another's entry from its own, even if that one was sent a moment later. A prefix is
remembered for the rest of its period, and through the next.
"""

import time
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cachewall.state.mirror import MirroredCollection
from cachewall.state.records import Retention
from cachewall.state.store import Store

LONGEST_PERIOD_S = 86400

_KEEP = Retention(seconds=2 * LONGEST_PERIOD_S, records=500_000)
_LEAST_USEFUL_S = 3600  # A history that reaches back less far than this cannot tell what is unexplained.
# A full store drops the entries that were sent first. Then a prefix that is sent again gets one for this period too.
_RENEWAL_PERIOD_S = _LEAST_USEFUL_S // 2
_ENTRIES_PER_HOUR = 30_000  # that one process writes for one tenant
_MAX_UNWRITTEN = 100_000
_ENTRIES_PER_CALL = 1024
_LOCAL_SLOTS = 2**17  # of eight bytes
_SENT_TWICE = 1  # the lowest bit of a local slot; no entry has it


class Sender(NamedTuple):
    """Whose history it is."""

    tenant: str
    period_s: int
    gap_digest: int  # It is written in place of entries that were left out, to say that the history has gaps.


class PrefixHistory:
    """Notes what is sent, and looks it up. A table in memory spares the store what this process has told it already."""

    def __init__(self, store: Store, cuts: MirroredCollection[float]) -> None:
        self._store = store
        self._cuts = cuts  # has the time up to which entries have been dropped for lack of room
        self._local = array("Q", [0]) * _LOCAL_SLOTS
        self._unwritten: list[tuple[int, float]] = []
        self._written_by_tenant: Counter[str] = Counter()
        self._counted_hour = 0

    @property
    def is_too_short(self) -> bool:
        """Whether so much is being sent that the store has had to drop recent entries."""
        return self._cuts.get("latest", 0) > time.time() - _LEAST_USEFUL_S

    def note(self, sender: Sender, digests: Sequence[int], now: float) -> int:
        """Note a chain of digests, each of a longer prefix. Returns how many this process knows to have been sent."""
        known = self._note_in(int(now // sender.period_s), sender, digests, now)
        if known and self._cuts and sender.period_s > _RENEWAL_PERIOD_S:
            self._note_in(int(now // _RENEWAL_PERIOD_S), sender, digests[:known], now)
        return known

    def entries_of(self, digest: int, period_s: int, sent_at: float) -> list[int]:
        """Return the entries that can explain a digest sent at that time: of its period, and of the one before."""
        periods = [int(sent_at // period_s)]
        if self._cuts and period_s > _RENEWAL_PERIOD_S:
            periods.append(int(sent_at // _RENEWAL_PERIOD_S))
        return [_entry(digest, period - age) for period in periods for age in (0, 1)]

    async def flush(self) -> None:
        """Write what has been noted. Writing an entry twice changes nothing."""
        for _ in range(0, len(self._unwritten), _ENTRIES_PER_CALL):
            batch = self._unwritten[:_ENTRIES_PER_CALL]
            await self._store.write_prefixes(batch)
            del self._unwritten[: len(batch)]

    async def look_up(self, entries: Iterable[int]) -> Mapping[int, Sequence[float]]:
        """Return the times of those entries that the store has."""
        distinct = list(set(entries))
        times: dict[int, Sequence[float]] = {}
        for start in range(0, len(distinct), _ENTRIES_PER_CALL):
            times.update(await self._store.read_prefixes(distinct[start : start + _ENTRIES_PER_CALL]))
        return times

    async def trim(self) -> None:
        """Drop the entries that are too old or too many. One process does this for all."""
        cut_at = await self._store.trim_prefixes(_KEEP)
        if cut_at:
            self._cuts.put("latest", cut_at)
        elif self._cuts.get("latest", 0) < time.time() - _KEEP.seconds:
            self._cuts.delete("latest")

    def _note_in(self, period: int, sender: Sender, digests: Sequence[int], now: float) -> int:
        known = 0
        for index in range(len(digests) - 1, -1, -1):
            entry = _entry(digests[index], period)
            slot_value = self._local[_slot(entry)]
            if slot_value == entry | _SENT_TWICE:  # So were all the shorter ones.
                return max(known, index + 1)
            if slot_value == entry:
                known = max(known, index + 1)
            if not self._has_room_for(sender.tenant, now):
                self._note_gap(sender, now)
                break
            self._local[_slot(entry)] = entry | _SENT_TWICE if slot_value == entry else entry
            self._unwritten.append((entry, now))
        return known

    def _has_room_for(self, tenant: str, now: float) -> bool:
        """Count one more entry of a tenant's, if it may have one. So no tenant can push the others' out."""
        hour = int(now // 3600)
        if hour != self._counted_hour:
            self._counted_hour = hour
            self._written_by_tenant.clear()
        self._written_by_tenant[tenant] += 1
        return self._written_by_tenant[tenant] <= _ENTRIES_PER_HOUR and len(self._unwritten) < _MAX_UNWRITTEN

    def _note_gap(self, sender: Sender, now: float) -> None:
        entry = _entry(sender.gap_digest, int(now // sender.period_s))
        if self._local[_slot(entry)] != entry and len(self._unwritten) < 2 * _MAX_UNWRITTEN:
            self._local[_slot(entry)] = entry
            self._unwritten.append((entry, now))


def _entry(digest: int, period: int) -> int:
    return (digest ^ (period << 1)) & ~_SENT_TWICE


def _slot(entry: int) -> int:
    return (entry >> 1) % _LOCAL_SLOTS
