"""Asking each kind of engine what it is, what it advertises and what it can really hold."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from cachewall.state.facts import Reading
from cachewall.upstreams.client import Call, UpstreamClient
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import QUICK, Endpoint

_MAX_PAGE_BYTES = 16 * 1024 * 1024
_OLLAMA_LEAST_CONTEXT = 4096
_SGLANG_MENDED = (0, 5, 23)  # the first release with every fix to the hand-off
_MAX_WORKERS = 256
_SGLANG_MODEL = ("model_path", "served_model_name", "tokenizer_path", "chat_template", "weight_version")

Query = Sequence[tuple[str, str]]


class Server(NamedTuple):
    client: UpstreamClient
    route: Route
    endpoint: Endpoint
    failed: list[str]  # the pages that it has, and could not give

    async def page(self, path: str, body: object = None, query: Query = ()) -> bytes:
        """Empty if the server does not give it. Raises if the server cannot be reached."""
        call = Call(path, None, "GET", query=query, at_root=True)
        if body:
            call = call._replace(body=msgspec.json.encode(body), method="POST")
        async with self.client.send(self.route, self.endpoint, call, QUICK) as response:
            page = await response.body(_MAX_PAGE_BYTES)
        if response.status >= 500 and response.status != 501:
            self.failed.append(path)
        return page if response.status == 200 else b""

    async def json(self, path: str, body: object = None, query: Query = ()) -> dict[str, Any]:
        try:
            value = msgspec.json.decode(await self.page(path, body, query))
        except (msgspec.DecodeError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}

    async def models(self) -> list[dict[str, Any]]:
        """The route's own entry in the model list, or all entries if it has none."""
        models = _objects((await self.json("/v1/models")).get("data"))
        return [model for model in models if model.get("id") == self.route.upstream_model] or models

    async def workers(self) -> list[str] | None:
        """The workers that a router lists and that speak HTTP, or None if this is no router."""
        listed = (await self.json("/workers")).get("workers")
        if not isinstance(listed, list):
            is_sglang = self.route.upstream.kind == "sglang"
            return [] if is_sglang and "workers_count" in await self.json("/get_server_info") else None
        workers = _objects(listed)
        own = [worker for worker in workers if worker.get("model_id") == self.route.upstream_model]
        urls = {re.sub(r"@\d+$", "", str(worker.get("url"))) for worker in own or workers}  # less a parallel rank
        return sorted(url for url in urls if re.fullmatch(r"https?://[^\s@?#]+", url))[:_MAX_WORKERS]


async def _cachewall(server: Server) -> Reading:
    stats, models = await server.json("/stats"), await server.models()
    return Reading(
        advertised_tokens=_advertised(models),
        pool_tokens=least([stats.get("kv_tokens")]),
        version=_text(stats.get("version")),
        model=_digest(_names(models)),
        started=least(model.get("created") for model in models) or 0,
    )


async def _vllm(server: Server) -> Reading:
    pools, metrics = [], await server.page("/metrics")
    for labels in re.findall(rb"^vllm:cache_config_info\{(.*)\}", metrics, re.MULTILINE):
        sizes = {name: int(value) for name, value in re.findall(rb'(\w+)="(\d{1,15})"', labels)}
        pools.append(
            sizes.get(b"kv_cache_size_tokens") or sizes.get(b"num_gpu_blocks", 0) * sizes.get(b"block_size", 0)
        )
    started = re.search(rb"^process_start_time_seconds (\d+(\.\d+)?(e\+?\d\d?)?)$", metrics, re.MULTILINE)
    models = await server.models()
    return Reading(
        advertised_tokens=_advertised(models),
        pool_tokens=least(pools),
        version=_text((await server.json("/version")).get("version")),
        model=_digest(_names(models)),
        started=float(started[1]) if started else 0,
    )


async def _sglang(server: Server) -> Reading:
    """Its reply can hold credentials, so only these few values are kept."""
    info = await server.json("/server_info") or await server.json("/get_server_info")
    behind = [*_objects(info.get("prefill")), *_objects(info.get("decode"))]  # as a router lists its workers
    parts, models = [info, *behind], await server.models()
    refused_at = least(part.get("max_req_input_len") for part in parts)
    return Reading(
        advertised_tokens=_advertised(models) or least(part.get("context_length") for part in parts),
        pool_tokens=least(part.get("max_total_num_tokens") for part in parts),
        prompt_tokens=refused_at and refused_at - 1,
        version=min((_text(part["version"]) for part in parts if part.get("version")), key=_release, default=""),
        disaggregated=bool(behind) or info.get("disaggregation_mode") in ("prefill", "decode"),
        truncates=any(part.get("allow_auto_truncate") is True for part in parts),
        model=_digest([*_names(models), *(part.get(key) for part in parts for key in _SGLANG_MODEL)]),
    )


async def _llamacpp(server: Server) -> Reading:
    """The model list has only the training length, which promises nothing."""
    props = await server.json("/props")
    if props.get("role") == "router":  # Its own page is a dummy, and asking for a model's would load that model.
        props = await server.json("/props", query=[("model", server.route.upstream_model), ("autoload", "false")])
    names = _names(await server.models())
    slot = least(settings.get("n_ctx") for settings in _objects([props.get("default_generation_settings")]))
    return Reading(
        advertised_tokens=slot,
        pool_tokens=slot,
        prompt_tokens=slot and slot - 1,
        version=_text(props.get("build_info")),
        model=_digest([*names, props.get("model_path"), props.get("model_alias"), props.get("chat_template")]),
    )


async def _ollama(server: Server) -> Reading:
    """Only a loaded model shows its real context."""
    name = server.route.upstream_model
    details = await server.json("/api/show", {"model": name})
    shown = _objects([details.get("model_info")])
    advertised = least(value for info in shown for key, value in info.items() if key.endswith(".context_length"))
    loaded = _objects((await server.json("/api/ps")).get("models"))
    pool = least(model.get("context_length") for model in loaded if model.get("name") in (name, f"{name}:latest"))
    version = _text((await server.json("/api/version")).get("version"))
    assumed = _OLLAMA_LEAST_CONTEXT if version and not pool else None
    lines = str(details.get("modelfile") or "").splitlines()  # Its parameters come in a new order each time.
    model = _digest([*lines, details.get("template"), details.get("modified_at")])
    return Reading(advertised_tokens=advertised, pool_tokens=pool, prompt_tokens=assumed, version=version, model=model)


READERS: dict[str, Callable[[Server], Awaitable[Reading]]] = {
    "cachewall": _cachewall,
    "vllm": _vllm,
    "sglang": _sglang,
    "llamacpp": _llamacpp,
    "ollama": _ollama,
}


def has_handoff_faults(reading: Reading) -> bool:
    return reading.disaggregated and bool(reading.version) and _release(reading.version) < (*_SGLANG_MENDED, 0)


def least(values: Iterable[object]) -> int | None:
    return min((value for value in values if type(value) is int and value > 0), default=None)


def _advertised(models: list[dict[str, Any]]) -> int | None:
    return least(model.get("max_model_len") for model in models)


def _names(models: list[dict[str, Any]]) -> list[object]:
    return [model.get(key) for model in models for key in ("id", "root")]


def _digest(parts: list[object]) -> str:
    """Empty if the server gave none of them."""
    given = sorted({str(part) for part in parts if part})
    return sha256(repr(given).encode()).hexdigest()[:16] if given else ""


def _release(version: str) -> tuple[int, ...]:
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)(\.?(?:rc|a|b|dev))?", version)
    return (*map(int, match.groups()[:3]), -bool(match[4])) if match else (0,)


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(value: object) -> str:
    return re.sub(r"[^\w.+-]", "", value)[:64] if isinstance(value, str) else ""
