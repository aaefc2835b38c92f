"""Who goes first, and who gives way, when owners compete."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from collections.abc import Sequence as Many

from cachewall_backend.engine.request import Request
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.states import SequenceState

_PREEMPTIBLE = (SequenceState.PREFILL, SequenceState.DECODE)


def pages_by_owner(running: Iterable[Sequence]) -> Counter[str]:
    pages: dict[str, set[int]] = {}
    for sequence in running:
        pages.setdefault(sequence.request.owner, set()).update(ref.page for ref in sequence.block_table)
    return Counter({owner: len(own) for owner, own in pages.items()})


def in_line(waiting: Many[Sequence], running: Iterable[Sequence]) -> list[Sequence]:
    """Each owner's longest-waiting sequence, the owner with the fewest running first."""
    load, firsts = Counter(sequence.request.owner for sequence in running), dict[str, Sequence]()
    for sequence in waiting:
        firsts.setdefault(sequence.request.owner, sequence)
    return sorted(firsts.values(), key=lambda sequence: load[sequence.request.owner])


def victim(running: Many[Sequence], shares: Mapping[str, int]) -> Sequence | None:
    """The newest sequence of the owner with the largest share."""
    newest_first = (sequence for sequence in reversed(running) if sequence.state in _PREEMPTIBLE)
    return max(newest_first, key=lambda sequence: shares[sequence.request.owner], default=None)


def yielding_slot(running: Many[Sequence], owner: str) -> Sequence | None:
    """One whose owner would still have no fewer than `owner`, so that the two never trade places back and forth."""
    load = Counter(sequence.request.owner for sequence in running)
    found = victim(running, load)
    return found if found and load[found.request.owner] - 1 >= load[owner] + 1 else None


def yielding_pages(running: Many[Sequence], owner: str, pages: int) -> Sequence | None:
    held = pages_by_owner(running)
    found = victim(running, held)
    return found if found and held[found.request.owner] - len(found.block_table) >= held[owner] + pages else None


def displaced(live: Mapping[Request, Collection[Sequence]], newcomer: Request, places: int) -> list[Request] | None:
    """The unstarted requests that must leave a full queue to make that many places. None if that is not fair."""
    load: Counter[str] = Counter()
    for request, sequences in live.items():
        load[request.owner] += len(sequences)
    unstarted = [request for request in reversed(list(live)) if not any(one.started for one in live[request])]
    leaving: list[Request] = []
    while places > 0:
        found = max(unstarted, key=lambda request: load[request.owner], default=None)
        if found is None or load[found.owner] <= load[newcomer.owner] + newcomer.choices:
            return None
        unstarted.remove(found)
        leaving.append(found)
        load[found.owner], places = load[found.owner] - len(live[found]), places - len(live[found])
    return leaving
