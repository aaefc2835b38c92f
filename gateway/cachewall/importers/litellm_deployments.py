"""Reads one entry of LiteLLM's `model_list`."""

import os
import re
from decimal import Decimal
from typing import NamedTuple
from urllib.parse import urlsplit

from cachewall.config.values import Secret, integer_parser, parse_number, parse_price, parse_seconds, url
from cachewall.dialects.json_values import Json
from cachewall.importers.entries import Entry
from cachewall.importers.litellm_clouds import READERS
from cachewall.importers.litellm_providers import PROVIDERS, Provider, split_model
from cachewall.providers.kinds import KINDS

parse_count = integer_parser(1)
parse_retries = integer_parser(0, 10)

_TEXT_MODES = ("", "chat", "completion", "responses")
_OTHER_MODES = {  # each with its dialect
    "embedding": "embeddings",
    "moderation": "moderations",
    "rerank": "rerank",
    "audio_transcription": "transcriptions",
    "audio_speech": "speech",
    "image_generation": "images",
}
_PRICES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
    "cache_write_long": "cache_creation_input_token_cost_above_1hr",
}
_ROUTE_IN_URL = re.compile(r"(/openai/deployments/.*|/chat/completions|/v1/messages)?/*$")
_AZURE_VERSION = re.compile(r"\d{4}-\d\d-\d\d(-preview)?")


class Deployment(NamedTuple):
    """One model at one URL."""

    entry: Entry
    model_name: str  # that clients ask for
    url: str
    key: Secret | str | None  # the key itself, or the name of its variable
    upstream: Json  # the other settings of its upstream
    model: Json  # those of its model


def read_deployment(entry: Entry, credentials: dict[str, Entry], defaults: Json) -> Deployment:
    """Read an entry. `defaults` are settings for its upstream. Raises `ValueError` if it cannot be carried over."""
    parameters = entry.at("litellm_params")
    info = entry.at("model_info")
    credential_name = parameters.at("litellm_credential_name")
    if credential_name and credential_name.text not in credentials:
        raise ValueError("its `litellm_credential_name` is not in `credential_list`")
    credential_name.carry()

    def parameter(*names: str) -> Entry:
        own = parameters.at(*names)
        if own or not credential_name:
            return own
        return credentials[credential_name.text].at(*names)

    model_name = entry.at("model_name").text
    provider_name, name = split_model(parameters.at("model").resolved(), parameters.at("custom_llm_provider").text)
    if not model_name or not name:
        raise ValueError("it needs a `model_name` and a `litellm_params.model`")
    if "*" in model_name or "*" in name:
        raise ValueError("cachewall has no wildcards, since it proves each model; list those that you use")
    if provider_name not in PROVIDERS:
        raise ValueError(f"cachewall cannot call the provider {provider_name or 'that this model implies'}")
    mode = info.at("mode").text
    if mode not in (*_TEXT_MODES, *_OTHER_MODES):
        raise ValueError("cachewall has no route for its `mode`")

    provider = PROVIDERS[provider_name]
    cloud = None
    if provider.kind in READERS:
        cloud = READERS[provider.kind](name, parameter)
        name = cloud.name
        provider = provider._replace(url=cloud.url)
    base_url = _base_url(parameter("api_base", "base_url"), provider)
    if provider.kind == "openai" and not (urlsplit(base_url).hostname or "").endswith("api.openai.com"):
        provider = Provider("generic")  # It only speaks OpenAI's API, and OpenAI's key is not for it.
    if mode in _OTHER_MODES and _OTHER_MODES[mode] not in KINDS[provider.kind].dialects:
        raise ValueError(f"cachewall has no {_OTHER_MODES[mode]} on the kind {provider.kind}")
    for carried in (
        entry.at("model_name"),
        parameters.at("model"),
        parameters.at("custom_llm_provider"),
        info.at("mode"),
    ):
        carried.carry()

    upstream = {"kind": provider.kind, **defaults}
    if cloud:
        upstream |= cloud.sign_in
        parameters.at("model").carry(cloud.advice)
    if provider.kind == "azure":
        upstream["api_version"] = parameter("api_version").take(_azure_version)
    upstream |= _call_settings(parameters, defaults.get("timeouts", {}))

    model = _model_settings(name, provider.kind, parameters, info)
    return Deployment(entry, model_name, base_url, _key(parameter("api_key"), provider), _given(upstream), model)


def _call_settings(parameters: Entry, default_timeouts: Json) -> Json:
    """Return the retries, the concurrency and the timeouts that a deployment gives its upstream."""
    settings: Json = {
        "retries": parameters.at("num_retries", "max_retries").take(parse_retries),
        "concurrency": parameters.at("max_parallel_requests").take(parse_count),
    }
    own_timeouts = {
        "total_seconds": parameters.at("timeout").take(parse_seconds),
        "idle_seconds": parameters.at("stream_timeout").take(parse_seconds),
    }
    timeouts = default_timeouts | _given(own_timeouts)
    if timeouts:
        settings["timeouts"] = timeouts
    return _given(settings)


def _model_settings(name: str, kind: str, parameters: Entry, info: Entry) -> Json:
    """Return the settings of a deployment's model, but for its upstream."""
    model: Json = {
        "name": name.removeprefix("responses/"),
        "context_tokens": info.at("max_input_tokens").take(parse_count),
        "max_output_tokens": info.at("max_output_tokens").take(parse_count),
        "prices": _prices(parameters, info),
    }
    if kind == "generic":  # LiteLLM calls no other route of such a server.
        mode = info.at("mode").text
        model["dialects"] = [_OTHER_MODES[mode]] if mode in _OTHER_MODES else ["chat", "embeddings"]
    return _given(model)


def _base_url(entry: Entry, provider: Provider) -> str:
    given = entry.resolved()
    if not given and provider.url_variable:
        given = entry.file.variables.get(provider.url_variable, os.environ.get(provider.url_variable, ""))
    if not given and provider.url is None:
        raise ValueError("it has no `api_base`")
    try:
        base_url = url(_ROUTE_IN_URL.sub("", given or provider.url or "", count=1))
    except ValueError as error:
        raise ValueError(f"its `api_base` cannot be used: {error}") from None
    differences = []
    if entry.variable:
        differences.append("is written out as the variable's value is now")
    if "/openai/deployments/" in given:
        differences.append("is cut before /openai/deployments; check the model's `name` and the `api_version`")
    entry.carry(", and ".join(differences))
    return base_url


def _key(entry: Entry, provider: Provider) -> Secret | str | None:
    """Return a key that the configuration has written out, or else the name of the variable that holds it."""
    entry.carry()
    if entry.text and entry.variable is None:
        return Secret(entry.text)
    variable = entry.variable or provider.key_variable
    if variable in entry.file.variables:
        return Secret(entry.file.variables[variable])
    return variable


def _azure_version(text: str) -> str | None:
    """Return a dated version, or None for the names of Azure's v1 API."""
    if text in ("v1", "preview", "latest"):
        return None
    if not _AZURE_VERSION.fullmatch(text):
        raise ValueError("not a version")
    return text


def _prices(parameters: Entry, info: Entry) -> Json | None:
    entries = {ours: parameters.at(theirs) or info.at(theirs) for ours, theirs in _PRICES.items()}
    prices = _given({ours: entry.take(_per_million) for ours, entry in entries.items()})
    if "input" in prices:
        if prices["input"] and "output" not in prices and info.at("mode").text != "embedding":
            entries["input"].carry("has no `output_cost_per_token` beside it, so output is free until you price it")
        return prices
    for ours in prices:
        entries[ours].leave("cachewall's `prices` need `input_cost_per_token` too")
    return None


def _per_million(price_per_token: str) -> Decimal:
    return parse_price(f"{parse_number(price_per_token).scaleb(6).normalize():f}")


def _given(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}
