"""The table of the routes for files and batches, and what they all do first."""

from collections.abc import Mapping

from cachewall.calls.relay import Ending
from cachewall.proxy.admission import Admission
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.files.batch_routes import (
    cancel_batch,
    delete_batch,
    describe_batch,
    download_results,
    list_batches,
)
from cachewall.proxy.files.file_routes import delete_file, describe_file, download_file, list_files
from cachewall.proxy.files.following import BatchFollower
from cachewall.proxy.files.new_batches import create_anthropic_batch, create_openai_batch
from cachewall.proxy.files.request import FileHandler, FileRequest
from cachewall.proxy.files.uploads import upload_file
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.pipeline import authenticate
from cachewall.state.store import StoreError
from cachewall_wire.errors import ApiError
from cachewall_wire.large_json.encode import encode_json

Handlers = Mapping[str, FileHandler]  # by method

# Both APIs have these, and the caller's headers tell which it speaks.
FILE_ROUTES: dict[str, Handlers] = {
    "/files": {"GET": list_files, "POST": upload_file},
    "/files/{id}": {"GET": describe_file, "DELETE": delete_file},
    "/files/{id}/content": {"GET": download_file},
}
OPENAI_BATCH_ROUTES: dict[str, Handlers] = {
    "/batches": {"GET": list_batches, "POST": create_openai_batch},
    "/batches/{id}": {"GET": describe_batch},
    "/batches/{id}/cancel": {"POST": cancel_batch},
}
ANTHROPIC_BATCH_ROUTES: dict[str, Handlers] = {
    "/messages/batches": {"GET": list_batches, "POST": create_anthropic_batch},
    "/messages/batches/{id}": {"GET": describe_batch, "DELETE": delete_batch},
    "/messages/batches/{id}/cancel": {"POST": cancel_batch},
    "/messages/batches/{id}/results": {"GET": download_results},
}


async def serve_file_request(handlers: Handlers, follower: BatchFollower, gateway: Gateway, client: Downstream) -> None:
    """Serve a request about files or batches. It counts towards its tenant's rate, and runs no model itself."""
    caller = await authenticate(gateway, client)
    handler = handlers[client.method]
    may_spend = handler in (create_openai_batch, create_anthropic_batch)
    async with Admission(gateway.state, client, caller, may_spend=may_spend, checks_budgets=True) as admission:
        try:
            answer = await handler(FileRequest(gateway, follower, client, caller, admission))
        except StoreError as error:
            message = "Files and batches cannot be used while the gateway's store is down."
            raise ApiError("upstream_unavailable", message, headers={"retry-after": "5"}).because(str(error)) from None
        if answer is None:
            return
        ending = Ending(encode_json(answer), is_stream=False)
        await client.write_most_of(ending)
    await client.write_rest_of(ending)
