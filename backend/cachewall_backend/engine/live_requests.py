"""The requests that an engine has taken and not yet ended: their places in the queue, and the ways that they end."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from cachewall_backend.engine.capacity import queue_full
from cachewall_backend.engine.fairness import requests_to_displace
from cachewall_backend.engine.inbox import Inbox, shutting_down
from cachewall_backend.engine.request import Request
from cachewall_backend.engine.scheduler import Scheduler
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.states import SequenceState
from cachewall_wire.errors import ApiError


class LiveRequests:
    """Keeps each live request's sequences. `add` and `cancel` are for any thread, and the rest for the engine's."""

    def __init__(
        self, scheduler: Scheduler, inbox: Inbox, counts: Counter[str], on_retired: Callable[[Sequence], None]
    ) -> None:
        self._scheduler = scheduler
        self._counts = counts
        self._on_retired = on_retired
        self._inbox = inbox  # Its lock also guards the two fields below.
        self._live: dict[Request, list[Sequence]] = {}
        self._displaced: set[Request] = set()  # live, but their places in the queue are given away

    def add(self, request: Request, sequences: list[Sequence], max_sequences: int) -> None:
        """Queue a request's sequences for the scheduler, or raise if there is no room or the engine is stopping."""
        with self._inbox.lock:
            if self._inbox.closed:
                raise shutting_down()
            self._make_room_in_queue(request, max_sequences)
            for sequence in sequences:
                sequence.transition_to(SequenceState.WAITING)
            self._live[request] = sequences
            self._inbox.post(partial(self._scheduler.add, sequences))

    def cancel(self, request: Request) -> None:
        """Have the engine's thread end a request, unless it has ended already."""
        with self._inbox.lock:
            if request in self._live:
                self._inbox.post(partial(self.abort, request, SequenceState.CANCELLED))

    def requests(self) -> list[Request]:
        """Return the live requests."""
        return list(self._live)

    def sequences_of(self, request: Request) -> list[Sequence]:
        """Return those of the request's sequences that have not ended."""
        return list(self._live.get(request, ()))

    def fail(self, request: Request, error: ApiError) -> None:
        """End a request with an error, unless it has ended already."""
        if request in self._live:
            self.abort(request, SequenceState.FAILED)
            request.deliver(error)

    def abort(self, request: Request, state: SequenceState) -> None:
        """End all of a request's sequences, and deliver nothing."""
        for sequence in self.sequences_of(request):
            self.retire(sequence, state)

    def retire(self, sequence: Sequence, state: SequenceState) -> None:
        """Remove a sequence that has ended, and forget its request if it was the last."""
        self._scheduler.remove(sequence, state)
        self._on_retired(sequence)
        with self._inbox.lock:
            siblings = self._live[sequence.request]
            siblings.remove(sequence)
            if not siblings:
                del self._live[sequence.request]
                self._displaced.discard(sequence.request)

    def _make_room_in_queue(self, newcomer: Request, max_sequences: int) -> None:
        """If the queue is full, displace requests of a larger owner, or raise if there is none."""
        queued = {request: sequences for request, sequences in self._live.items() if request not in self._displaced}
        missing_places = sum(map(len, queued.values())) + newcomer.choices - max_sequences
        if missing_places <= 0:
            return
        displaced = requests_to_displace(queued, newcomer, missing_places)
        if displaced is None:
            self._counts["refused_queue_full"] += 1
            raise queue_full()
        self._counts["refused_queue_full"] += len(displaced)
        for request in displaced:
            self._displaced.add(request)
            self._inbox.post(partial(self.fail, request, queue_full()))
