"""A gateway that serves nobody, for the commands that call upstreams or judge routes."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from cachewall.config.load import Config
from cachewall.proxy.gateway import Gateway
from cachewall.state.state import State
from cachewall.telemetry.telemetry import Telemetry
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.llhttp_transport import LlhttpTransport


@asynccontextmanager
async def idle_gateway(config: Config, *, with_state: bool = True) -> AsyncIterator[Gateway]:
    """Build a gateway with no listener and no background work.

    With `with_state`, the store is read first and written at the end. Otherwise it is left alone.
    """
    state = State(config.settings)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(aclosing(UpstreamClient(LlhttpTransport())))
        telemetry = Telemetry(scraped=False, instance=state.writer, exports=False)
        gateway = Gateway(ConfigSnapshot(config), state, client, telemetry)
        if with_state:
            await stack.enter_async_context(state.visiting())
        else:
            stack.push_async_callback(state.store.aclose)
        stack.push_async_callback(gateway.isolation.engines.aclose)
        yield gateway
