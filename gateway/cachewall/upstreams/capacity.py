"""Asking each kind of engine what it is, how many tokens it advertises and how many it can really hold."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from cachewall.sharing.resources import Use
from cachewall.state.probe_results import Reading
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import CONTROL_TIMEOUTS, Endpoint
from cachewall_wire.large_json.decode import WHOLE_BYTES, ValueLimits, decode_json

_MAX_PAGE_BYTES = 16 * 1024 * 1024
_PAGE_LIMITS = ValueLimits(values=100_000, containers=25_000)
_MAX_METRIC_LINE_BYTES = 8192
_MAX_METRIC_LINES = 256
_MAX_WORKERS = 256
_OLLAMA_MIN_CONTEXT_TOKENS = 4096
_SGLANG_FIXED_RELEASE = (0, 5, 23)  # the first with every fix to the hand-off
_SGLANG_MODEL_FIELDS = ("model_path", "served_model_name", "tokenizer_path", "chat_template", "weight_version")

Query = Sequence[tuple[str, str]]
JsonObject = dict[str, Any]


class EngineServer(NamedTuple):
    """One engine or router, whose status pages can be read."""

    client: UpstreamClient
    route: Route
    endpoint: Endpoint
    failed: list[str]  # collects the paths that it has, but answered with a server error

    async def page(self, path: str, body: object = None, query: Query = ()) -> bytes:
        """Return a page, or nothing if the server does not give it. Raises if the server cannot be reached."""
        call = HttpCall(path, method="GET", query=query, at_root=True)
        if body:
            call = replace(call, body=msgspec.json.encode(body), method="POST")
        with self.client.resources_for_checks(self.route) as resources:
            async with self.client.send_control(self.route, self.endpoint, call, CONTROL_TIMEOUTS) as response:
                page = await response.body(_MAX_PAGE_BYTES, resources.make_room_for_reply)
        if response.status == 200:
            return page
        if response.status >= 500 and response.status != 501:
            self.failed.append(path)
        return b""

    async def json(self, path: str, body: object = None, query: Query = ()) -> JsonObject:
        """Return a page as a JSON object, which is empty if the page is anything else."""
        page = await self.page(path, body, query)
        try:
            with self.client.resources_for_checks(self.route) as resources:
                resources.set_memory(Use.REPLY, len(page))
                decoding = partial(decode_json, page, limits=_PAGE_LIMITS)
                value = await resources.run(decoding, is_long=len(page) > WHOLE_BYTES)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return {}
        return _as_object(value)

    async def all_models(self) -> list[JsonObject]:
        """Return the entries of the model list."""
        page = await self.json("/v1/models")
        return _objects_in(page.get("data"))

    async def models(self) -> list[JsonObject]:
        """Return the route's own entry in the model list, or all entries if it has none."""
        models = await self.all_models()
        matching = [model for model in models if model.get("id") == self.route.upstream_model]
        return matching or models

    async def workers(self) -> list[str] | None:
        """Return the URLs of the workers that a router lists and that speak HTTP, or None if this is no router."""
        page = await self.json("/workers")
        if not isinstance(page.get("workers"), list):
            if self.route.upstream.kind == "sglang" and "workers_count" in await self.json("/get_server_info"):
                return []  # It is a router, but does not list them.
            return None
        workers = _objects_in(page["workers"])
        matching = [worker for worker in workers if worker.get("model_id") == self.route.upstream_model]
        urls = set()
        for worker in matching or workers:
            url = re.sub(r"@\d+$", "", str(worker.get("url")))  # without its data-parallel rank
            if re.fullmatch(r"https?://[^\s@?#]+", url):
                urls.add(url)
        return sorted(urls)[:_MAX_WORKERS]


async def _read_cachewall(server: EngineServer) -> Reading:
    stats = await server.json("/stats")
    models = await server.models()
    pool_tokens = _positive(stats.get("kv_tokens"))
    if server.route.kind.dialects.keys() == {"embeddings"}:  # The pool is another model's.
        pool_tokens = None
    return Reading(
        advertised_tokens=_min_positive_of(models, "max_model_len"),
        pool_tokens=pool_tokens,
        version=_version_text(stats.get("version")),
        uncached_embeddings=stats.get("caches_embeddings") is False,
        model=_digest(_model_names(models)),
        started=_min_positive_of(models, "created") or 0,
    )


async def _read_vllm(server: EngineServer) -> Reading:
    metrics = await server.page("/metrics")
    models = await server.models()
    version_page = await server.json("/version")
    return Reading(
        advertised_tokens=_min_positive_of(models, "max_model_len"),
        pool_tokens=_vllm_pool_tokens(metrics),
        version=_version_text(version_page.get("version")),
        model=_digest(_model_names(models)),
        started=_process_start_time(metrics),
    )


def _vllm_pool_tokens(metrics: bytes) -> int | None:
    """Return the size of the smallest KV pool on vLLM's metrics page."""
    pools = []
    for labels in _metric_lines(metrics, b"vllm:cache_config_info{"):
        sizes = {name: int(value) for name, value in re.findall(rb'\b(\w+)="(\d{1,15})"', labels)}
        tokens_in_blocks = sizes.get(b"num_gpu_blocks", 0) * sizes.get(b"block_size", 0)
        pools.append(sizes.get(b"kv_cache_size_tokens") or tokens_in_blocks)
    return min_positive(pools)


def _process_start_time(metrics: bytes) -> float:
    """Return when the engine started, in Unix seconds, or 0 if its metrics page does not say."""
    lines = _metric_lines(metrics, b"process_start_time_seconds ")
    if lines and re.fullmatch(rb"\d+(\.\d+)?(e\+?\d\d?)?", lines[0]):
        return float(lines[0])
    return 0


async def _read_sglang(server: EngineServer) -> Reading:
    """Read SGLang or its router. The page can hold credentials, so only these few values are kept."""
    info = await server.json("/server_info")
    if not info:
        info = await server.json("/get_server_info")
    models = await server.models()
    workers = _objects_in(info.get("prefill")) + _objects_in(info.get("decode"))  # as a router lists them
    engines = [info, *workers]

    versions = [_version_text(engine["version"]) for engine in engines if engine.get("version")]
    identity = _model_names(models)
    for engine in engines:
        identity += [engine.get(name) for name in _SGLANG_MODEL_FIELDS]
    return Reading(
        advertised_tokens=_min_positive_of(models, "max_model_len") or _min_positive_of(engines, "context_length"),
        pool_tokens=_min_positive_of(engines, "max_total_num_tokens"),
        prompt_tokens=_longest_prompt(refused_tokens=_min_positive_of(engines, "max_req_input_len")),
        version=min(versions, key=_release_order, default=""),
        disaggregated=bool(workers) or info.get("disaggregation_mode") in ("prefill", "decode"),
        truncates=any(engine.get("allow_auto_truncate") is True for engine in engines),
        model=_digest(identity),
    )


async def _read_llamacpp(server: EngineServer) -> Reading:
    """Read llama.cpp's slot size. Its model list has only the training length, which promises nothing."""
    props = await server.json("/props")
    if props.get("role") == "router":  # Its own page is a dummy, and asking for a model's would load that model.
        props = await server.json("/props", query=[("model", server.route.upstream_model), ("autoload", "false")])
    names = _model_names(await server.models())
    slot_settings = _as_object(props.get("default_generation_settings"))
    slot_tokens = _positive(slot_settings.get("n_ctx"))
    return Reading(
        advertised_tokens=slot_tokens,
        pool_tokens=slot_tokens,
        prompt_tokens=_longest_prompt(refused_tokens=slot_tokens),
        version=_version_text(props.get("build_info")),
        model=_digest([*names, props.get("model_path"), props.get("model_alias"), props.get("chat_template")]),
    )


async def _read_ollama(server: EngineServer) -> Reading:
    """Read Ollama. Only a loaded model shows its real context, so for any other the smallest is assumed."""
    name = server.route.upstream_model
    details = await server.json("/api/show", {"model": name})
    running = await server.json("/api/ps")
    version_page = await server.json("/api/version")

    model_info = _as_object(details.get("model_info"))
    loaded = [model for model in _objects_in(running.get("models")) if model.get("name") in (name, f"{name}:latest")]
    pool_tokens = _min_positive_of(loaded, "context_length")
    version = _version_text(version_page.get("version"))
    assumed_tokens = None
    if version and not pool_tokens:
        assumed_tokens = _OLLAMA_MIN_CONTEXT_TOKENS
    modelfile_lines = str(details.get("modelfile") or "").splitlines()  # They come in a new order each time.
    return Reading(
        advertised_tokens=min_positive(value for key, value in model_info.items() if key.endswith(".context_length")),
        pool_tokens=pool_tokens,
        prompt_tokens=assumed_tokens,
        version=version,
        model=_digest([*modelfile_lines, details.get("template"), details.get("modified_at")]),
    )


READERS: dict[str, Callable[[EngineServer], Awaitable[Reading]]] = {
    "cachewall": _read_cachewall,
    "vllm": _read_vllm,
    "sglang": _read_sglang,
    "llamacpp": _read_llamacpp,
    "ollama": _read_ollama,
}


def has_handoff_faults(reading: Reading) -> bool:
    """Return whether an SGLang server splits prefill from decode in a release that can mix up requests' pages."""
    if not reading.disaggregated or not reading.version:
        return False
    return _release_order(reading.version) < (*_SGLANG_FIXED_RELEASE, 0)


def min_positive(values: Iterable[object]) -> int | None:
    """Return the smallest positive integer among the values, and ignore all else."""
    return min((value for value in values if type(value) is int and value > 0), default=None)


def _positive(value: object) -> int | None:
    return min_positive([value])


def _min_positive_of(objects: list[JsonObject], key: str) -> int | None:
    return min_positive(entry.get(key) for entry in objects)


def _longest_prompt(refused_tokens: int | None) -> int | None:
    """Return the longest prompt of an engine that refuses one of `refused_tokens`."""
    if refused_tokens is None:
        return None
    return refused_tokens - 1


def _model_names(models: list[JsonObject]) -> list[object]:
    names: list[object] = []
    for model in models:
        names += [model.get("id"), model.get("root")]
    return names


def _digest(parts: list[object]) -> str:
    """Return a digest of the parts in any order, or nothing if the server gave none of them."""
    given = sorted({str(part) for part in parts if part})
    if not given:
        return ""
    return sha256(repr(given).encode()).hexdigest()[:16]


def _release_order(version: str) -> tuple[int, ...]:
    """Return a sort key for a version. A pre-release is before its release, and an unreadable one before all."""
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)(\.?(?:rc|a|b|dev))?", version)
    if match is None:
        return (0,)
    major, minor, patch, pre_release = match.groups()
    stage = -1 if pre_release else 0
    return int(major), int(minor), int(patch), stage


def _as_object(value: object) -> JsonObject:
    if isinstance(value, dict):
        return value
    return {}


def _objects_in(value: object) -> list[JsonObject]:
    if isinstance(value, list):
        return [item for item in value if isinstance(item, dict)]
    return []


def _version_text(value: object) -> str:
    """Reduce what a server gave as its version to a short text that is safe to show."""
    if isinstance(value, str):
        return re.sub(r"[^\w.+-]", "", value)[:64]
    return ""


def _metric_lines(metrics: bytes, start: bytes) -> list[bytes]:
    """Return the rest of each line that begins with `start`. Both the lines and their number are bounded."""
    pattern = b"\n%b(.{0,%d})" % (re.escape(start), _MAX_METRIC_LINE_BYTES)
    matches = re.finditer(pattern, b"\n" + metrics)
    return [match[1] for match in islice(matches, _MAX_METRIC_LINES)]
