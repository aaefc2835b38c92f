"""The request path: each stage takes the typed value that the one before it returned.

    authenticate -> admit -> read -> validate -> translate -> apply walls -> reserve tokens -> send -> write
       Caller               RawBody  ValidatedRequest              Plan                        Ending

`send` passes the door and tries the replicas, once for each model. It writes a stream's events as they come, or as the
hold lets them go, and returns only the reply's last bytes. Any stage ends the request by raising `ApiError`. `app.py`
turns that into an error reply, and records every request however it ended.
"""

from contextlib import nullcontext

from cachewall.proxy.admission import Admission, not_ready
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.plan import make_first_plan
from cachewall.proxy.request import SMALL_BODY_BYTES, read, validate
from cachewall.proxy.send import send
from cachewall.proxy.stored import make_stored_plan, validate_stored
from cachewall.proxy.translated_count import count_translated, needs_translated_count
from cachewall.tenants.authenticator import Caller
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError


async def serve_model_request(gateway: Gateway, client: Downstream) -> None:
    """Serve a request that has a body in one of the dialects."""
    caller = await authenticate(gateway, client)
    async with Admission(gateway.state, client, caller) as admission:
        body = await read(client)
        with UntilClientLeaves(client.receive) if body.size_bytes > SMALL_BODY_BYTES else nullcontext():
            request = await validate(client, caller, body)
            del body  # Its memory is no longer counted.
            plan = None
            if not needs_translated_count(request):
                plan = await make_first_plan(gateway, request)
        if plan is None:
            with UntilClientLeaves(client.receive):
                ending = await count_translated(gateway, client, request)
        else:
            await admission.reserve_tokens(request, plan)
            ending = await send(gateway, client, request, plan)
        await client.write_most_of(ending)
    # The last bytes leave only now, so that a client which calls again at once finds its limits settled.
    await client.write_rest_of(ending)


async def serve_stored_response(gateway: Gateway, client: Downstream) -> None:
    """Serve a request to read, cancel or delete a stored response. It has an id in place of a body."""
    caller = await authenticate(gateway, client)
    async with Admission(gateway.state, client, caller) as admission:
        stored = validate_stored(client, caller)
        plan = make_stored_plan(gateway, stored)
        await admission.reserve_tokens(stored.request, plan)
        ending = await send(gateway, client, stored.request, plan)
        await client.write_most_of(ending)
    await client.write_rest_of(ending)


async def authenticate(gateway: Gateway, client: Downstream) -> Caller:
    """Find the tenant from the request's credential, and wait for that tenant's turn. Raises `ApiError`."""
    try:
        caller = await client.snapshot.authenticator.authenticate(client.headers, gateway.key_sets)
    except ApiError:
        if not gateway.state.ready:  # It may be a managed tenant's.
            raise not_ready() from None
        raise
    client.log.tenant = caller.policy.tenant
    await client.open_account(gateway.sharing, caller.policy.tenant)
    if not caller.policy.enabled:
        raise ApiError("forbidden", "This tenant is disabled.")
    return caller
