"""Taking the backend's guards out, from outside. No setting of the server does this."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from cachewall_backend.engine.scheduler import Scheduler
from cachewall_backend.engine.transfer import Transfer
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.memory.stamps import Stamps
from cachewall_backend.states import TransferState


def _admission():
    """The decode worker advertises and admits its own length, whatever the prefill workers hold."""
    yield patch("cachewall_backend.kv_transfer.receiver.KVReceiver._update_max_model_len", lambda self: None)


def _transfer_check():
    """However a transfer ended, its sequence goes on to decode."""
    end_transfer = Scheduler.end_transfer

    def trusting(self, transfer):
        transfer.received_tokens = transfer.span.end - transfer.span.start
        return end_transfer(self, transfer)

    yield patch.object(Scheduler, "end_transfer", trusting)
    yield patch.object(Transfer, "begin_write", lambda self, *_: self._transition_to(TransferState.WRITING))
    yield patch("cachewall_backend.engine.engine.Engine.fail_transfer", lambda *_: None)


def _deferred_release():
    """A sequence's pages are freed when it ends, though a write to them may be in flight."""
    yield patch.object(PagePool, "begin_write", lambda *_: None)
    yield patch.object(PagePool, "end_write", lambda *_: None)


def _read_check():
    yield patch.object(Stamps, "violations", lambda *_: {})
    yield patch.object(Stamps, "is_written", lambda *_: True)


def _zeroing():
    """Only the data stays. The stamp is still cleared, or the read check would refuse every reused page."""
    yield patch("cachewall_backend.memory.store.KVStore.zero", lambda self, pages: self.stamps.record_zeroing(pages))


GUARDS = {
    "admission": _admission,
    "transfer check": _transfer_check,
    "deferred release": _deferred_release,
    "read check": _read_check,
    "zeroing": _zeroing,
}


@contextmanager
def without(*names):
    with ExitStack() as stack:
        for name in names:
            for change in GUARDS[name]():
                stack.enter_context(change)
        yield
