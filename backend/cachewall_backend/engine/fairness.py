"""Fairness among owners: which sequence starts next, which is preempted, and which request leaves a full queue."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter

from cachewall_backend.engine.request import Request
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.states import SequenceState

_PREEMPTIBLE = (SequenceState.PREFILL, SequenceState.DECODE)


def pages_by_owner(running: Iterable[Sequence]) -> Counter[str]:
    """Count the distinct pages that each owner's sequences hold."""
    pages: dict[str, set[int]] = {}
    for sequence in running:
        owner_pages = pages.setdefault(sequence.owner, set())
        owner_pages.update(ref.page for ref in sequence.block_table)
    return Counter({owner: len(owner_pages) for owner, owner_pages in pages.items()})


def start_candidates(waiting: Iterable[Sequence], running: Iterable[Sequence]) -> list[Sequence]:
    """Return each owner's longest-waiting sequence, the owner with the fewest running first."""
    running_by_owner = _running_by_owner(running)
    oldest_by_owner: dict[str, Sequence] = {}
    for sequence in waiting:
        oldest_by_owner.setdefault(sequence.owner, sequence)
    return sorted(oldest_by_owner.values(), key=lambda sequence: running_by_owner[sequence.owner])


def preemption_victim(running: list[Sequence], usage_by_owner: Mapping[str, int]) -> Sequence | None:
    """Return the newest preemptible sequence of the owner that uses the most."""
    newest_first = (sequence for sequence in reversed(running) if sequence.state in _PREEMPTIBLE)
    return max(newest_first, key=lambda sequence: usage_by_owner[sequence.owner], default=None)


def victim_for_slot(running: list[Sequence], owner: str) -> Sequence | None:
    """Return a sequence to preempt so that `owner` can run one more, if that is fair.

    Its owner must be left with no fewer than `owner`, so that the two never trade places back and forth.
    """
    running_by_owner = _running_by_owner(running)
    least_running = running_by_owner[owner] + 2  # for the victim's owner, which loses one as `owner` gains one
    if max(running_by_owner.values(), default=0) < least_running:
        return None
    victim = preemption_victim(running, running_by_owner)
    if victim is None or running_by_owner[victim.owner] < least_running:
        return None
    return victim


def victim_for_pages(running: list[Sequence], owner: str, pages: int) -> Sequence | None:
    """Return a sequence to preempt so that `owner` can hold `pages` more, if its own owner is left with no fewer."""
    held = pages_by_owner(running)
    victim = preemption_victim(running, held)
    if victim is None or held[victim.owner] - len(victim.block_table) < held[owner] + pages:
        return None
    return victim


def requests_to_displace(
    queued: Mapping[Request, Collection[Sequence]], newcomer: Request, places: int
) -> list[Request] | None:
    """Return the unstarted requests that must leave a full queue to free that many places, or None if that is unfair.

    Each is the newest request of the owner with the most sequences.
    """
    sequences_by_owner: Counter[str] = Counter()
    unstarted = []
    for request, sequences in queued.items():
        sequences_by_owner[request.owner] += len(sequences)
        if not any(sequence.has_started for sequence in sequences):
            unstarted.append(request)

    displaced = []
    while places > 0:
        victim = max(reversed(unstarted), key=lambda request: sequences_by_owner[request.owner], default=None)
        if victim is None or sequences_by_owner[victim.owner] <= sequences_by_owner[newcomer.owner] + newcomer.choices:
            return None
        unstarted.remove(victim)
        displaced.append(victim)
        sequences_by_owner[victim.owner] -= len(queued[victim])
        places -= len(queued[victim])
    return displaced


def _running_by_owner(running: Iterable[Sequence]) -> Counter[str]:
    return Counter(map(attrgetter("owner"), running))
