"""Taking an upstream's slot back from a stream that its client does not read."""

import asyncio

from cachewall.upstreams.queues import Turn
from cachewall_wire.errors import ApiError
from cachewall_wire.interruption import Interruptible
from cachewall_wire.reply import Reply

CHECK_EVERY_S = 0.5
_MOST_STALLED_CHECKS = 10  # in all, so that reading a trickle does not help


class UnlessStalled:
    """Interrupts its block once the client has kept its stream waiting for long, while other tenants need the slot."""

    def __init__(self, reply: Reply, turn: Turn) -> None:
        self._reply = reply
        self._turn = turn
        self._block = Interruptible()
        self._stalled_checks = 0

    def __enter__(self) -> None:
        self._block.__enter__()
        self._timer = asyncio.get_running_loop().call_later(CHECK_EVERY_S, self._check)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        self._block.__exit__(kind)

    def _check(self) -> None:
        if self._reply.open_writes:
            self._stalled_checks += 1
            if self._stalled_checks >= _MOST_STALLED_CHECKS and self._turn.keeps_others_waiting:
                message = "The stream was not being read, while others waited for its upstream."
                self._block.interrupt(ApiError("rate_limit_exceeded", message))
        self._timer = asyncio.get_running_loop().call_later(CHECK_EVERY_S, self._check)
