"""A gateway that serves nobody, for the commands that read or change the state."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from cachewall.config.load import Config
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.rules import Rules
from cachewall.state.state import State
from cachewall.telemetry.telemetry import Telemetry
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.transport import Transport


@asynccontextmanager
async def idle_gateway(config: Config, *, with_state: bool = True) -> AsyncIterator[Gateway]:
    state = State(config.settings)
    async with aclosing(UpstreamClient(Transport())) as client:
        gateway = Gateway(Rules(config), state, client, Telemetry(scraped=False, instance=state.writer, exports=False))
        async with state.visiting() if with_state else aclosing(state.store), aclosing(gateway.isolation.engines):
            yield gateway
