"""The request path: each stage takes the typed value that the one before it returned.

    authenticate -> read -> validate -> apply walls -> admit -> send -> write
       Caller       bytes   ValidatedRequest   Plan                Ending

`send` passes the door and tries the replicas, once for each model. It writes a stream's events as they come, or as the
hold lets them go, and returns only the reply's last bytes. Any stage ends the request by raising `ApiError`. `app.py`
turns that into an error reply, and records every request however it ended.
"""

from cachewall.proxy.admission import Admission
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.plan import make_first_plan
from cachewall.proxy.request import validate
from cachewall.proxy.send import send
from cachewall.proxy.stored import make_stored_plan, validate_stored
from cachewall.tenants.authenticator import Caller
from cachewall_wire.body import read_body


async def serve_model_request(gateway: Gateway, client: Downstream) -> None:
    """Serve a request that has a body in one of the dialects."""
    max_body_bytes = client.snapshot.settings.max_body_bytes
    caller = await authenticate(gateway, client)
    with gateway.body_budget.reserve(caller.policy.tenant, max_body_bytes) as reservation:
        body = await read_body(client.scope, client.receive, max_body_bytes, reservation.charge)
        request = await validate(client, caller, body)
        plan = await make_first_plan(gateway, request)
    async with Admission(gateway.state, client, request, plan):
        ending = await send(gateway, client, request, plan)
    # The last bytes leave only now, so that a client which calls again at once finds its limits settled.
    await client.write_ending(ending)


async def serve_stored_response(gateway: Gateway, client: Downstream) -> None:
    """Serve a request to read, cancel or delete a stored response. It has an id in place of a body."""
    caller = await authenticate(gateway, client)
    stored = validate_stored(client, caller)
    plan = make_stored_plan(gateway, stored)
    async with Admission(gateway.state, client, stored.request, plan):
        ending = await send(gateway, client, stored.request, plan)
    await client.write_ending(ending)


async def authenticate(gateway: Gateway, client: Downstream) -> Caller:
    """Find the tenant from the request's credential. Raises `ApiError` if there is none."""
    caller = await client.snapshot.authenticator.authenticate(client.headers, gateway.key_sets)
    client.log.tenant = caller.policy.tenant
    return caller
