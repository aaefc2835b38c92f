"""A tenant's list of models, in the shape that its SDK expects."""

from cachewall.dialects.shapes import Json
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.gateway import Gateway


async def list_models(gateway: Gateway, exchange: Exchange) -> None:
    await gateway.authenticate(exchange)
    names = exchange.rules.models_of(exchange.caller.policy)
    page: Json = {"object": "list"}
    if exchange.dialect.name == "messages":
        page = {"has_more": False, "first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
    await exchange.reply.json(page | {"data": [_model(exchange, name) for name in names]})


async def show_model(gateway: Gateway, exchange: Exchange) -> None:
    await gateway.authenticate(exchange)
    route = exchange.rules.route(exchange.caller.policy, exchange.scope["path_params"]["model"])
    await exchange.reply.json(_model(exchange, route.model))


def _model(exchange: Exchange, name: str) -> Json:
    if exchange.dialect.name == "messages":
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
        }
    return {"id": name, "object": "model", "created": 0, "owned_by": "cachewall"}
