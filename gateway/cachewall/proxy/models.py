"""`GET /v1/models`: a tenant's models, in the format that its SDK expects."""

from cachewall.dialects.base import Dialect
from cachewall.dialects.json_values import Json
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.pipeline import authenticate


async def list_models(gateway: Gateway, client: Downstream) -> None:
    """Reply with every model that the tenant may use."""
    caller = await authenticate(gateway, client)
    names = client.snapshot.models_of(caller.policy)
    models = [_describe(client.dialect, name) for name in names]
    if client.dialect.name == "messages":
        await client.reply.json(_anthropic_page(models))
    else:
        await client.reply.json({"object": "list", "data": models})


async def show_model(gateway: Gateway, client: Downstream) -> None:
    """Reply with one model, if the tenant may use it."""
    caller = await authenticate(gateway, client)
    route = client.snapshot.route(caller.policy, client.path_params["model"])
    await client.reply.json(_describe(client.dialect, route.model))


def _anthropic_page(models: list[Json]) -> Json:
    page: Json = {"has_more": False, "first_id": None, "last_id": None, "data": models}
    if models:
        page["first_id"] = models[0]["id"]
        page["last_id"] = models[-1]["id"]
    return page


def _describe(dialect: Dialect, name: str) -> Json:
    if dialect.name == "messages":
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
        }
    return {"id": name, "object": "model", "created": 0, "owned_by": "cachewall"}
