"""Turns the `config.yaml` of a LiteLLM proxy into the settings of cachewall.yaml."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from cachewall.config.values import Secret, parse_seconds
from cachewall.dialects.json_values import Json
from cachewall.importers.entries import Entry, Remark, SourceFile
from cachewall.importers.litellm_deployments import Deployment, parse_retries, read_deployment
from cachewall.importers.litellm_limits import read_limits

PROFILE = "imported"

_REDIS = "for several workers, set `state` to a Redis URL"
_TELEMETRY = "cachewall has no callbacks; it writes JSON logs, Prometheus metrics and OpenTelemetry traces"
_ADVICE = {
    "master_key": "cachewall has no master key: tenants have keys of their own, and the admin port has a token",
    "database_url": "keys, teams and spend in LiteLLM's database are not imported; use `cachewall tenant add`",
    "routing_strategy": "cachewall sends a request to the replica that has its prompt cached, within a bound on load",
    "context_window_fallbacks": "a prompt that is too long is refused, and does not fall back",
    "content_policy_fallbacks": "a refusal by the provider is passed on, and does not fall back",
    "drop_params": "cachewall drops a harmless field that the upstream lacks, and refuses any other",
    "cache": "cachewall keeps no cache of replies",
    **dict.fromkeys(("redis_host", "redis_port", "redis_password", "redis_url"), _REDIS),
    **dict.fromkeys(("callbacks", "success_callback", "failure_callback"), _TELEMETRY),
}


class Imported(NamedTuple):
    """The result of an import."""

    settings: Json  # the keys `upstreams`, `models` and `profiles`
    secrets: dict[str, Secret]  # by the path of the file that the settings name
    variables: list[str]  # that the settings name
    remarks: list[Remark]


class _Builder:
    """Collects the upstreams and the models. Deployments that agree in all of an upstream's settings share one."""

    def __init__(self) -> None:
        self.upstreams: dict[str, Json] = {}
        self.models: dict[str, Json] = {}
        self.secrets: dict[str, Secret] = {}
        self.members: dict[str, list[str]] = {}  # the models that each of LiteLLM's model names has become

    def add_group(self, name: str, deployments: list[Deployment], taken_names: set[str]) -> None:
        """Add the deployments of one name: as replicas where only their URLs differ, and otherwise as fallbacks."""
        pools: list[list[Deployment]] = []
        for deployment in deployments:
            pool = next((pool for pool in pools if _differs_only_in_url(pool[0], deployment)), None)
            if pool is None:
                pools.append([deployment])
            else:
                pool.append(deployment)

        self.members[name] = []
        for pool in pools:
            model = name
            if name in self.models:
                model = _free_name(name, taken_names | self.models.keys())
            self.models[model] = {"upstream": self._upstream_for(pool), **pool[0].model}
            self.members[name].append(model)
            if model != name:
                difference = f"is now the model {model}, a fallback of {name}, and no longer takes a share of its load"
                pool[0].entry.at("model_name").carry(difference)
        self.add_fallbacks(name, [name])

    def add_fallbacks(self, name: str, others: list[str]) -> None:
        """Let a model fall back to all that these names have become."""
        candidates = list(self.models[name].get("fallbacks", []))
        for other in others:
            candidates += self.members[other]
        fallbacks = [model for model in dict.fromkeys(candidates) if model != name]
        if fallbacks:
            self.models[name]["fallbacks"] = fallbacks

    def _upstream_for(self, pool: list[Deployment]) -> str:
        first = pool[0]
        kind = first.upstream["kind"]
        upstream = {"kind": kind, "urls": list(dict.fromkeys(deployment.url for deployment in pool))}
        if isinstance(first.key, Secret):
            upstream["api_key"] = {"file": self._file_for(first.key, kind)}
        elif first.key:
            upstream["api_key"] = {"env": first.key}
        upstream |= first.upstream
        for name, existing in self.upstreams.items():
            if existing == upstream:
                return name
        name = _free_name(kind, set(self.upstreams))
        self.upstreams[name] = upstream
        return name

    def _file_for(self, key: Secret, kind: str) -> str:
        for path, existing in self.secrets.items():
            if existing == key:
                return path
        path = f"secrets/upstream-{len(self.secrets) + 1}-{kind}.key"
        self.secrets[path] = key
        return path


def import_litellm(path: Path) -> Imported:
    """Read a configuration and the files that it includes. Raises `ConfigError` if one is not YAML."""
    files = _read_files(path)
    roots = [file.root for file in files]
    main = roots[0]
    deployments = _read_deployments(roots)
    by_name = defaultdict(list)
    for deployment in deployments:
        by_name[deployment.model_name].append(deployment)

    builder = _Builder()
    for name, group in by_name.items():
        builder.add_group(name, group, set(by_name))
    for root in roots:
        _read_fallbacks(root, builder)
        _read_aliases(root, builder)
        for section in ("general_settings", "litellm_settings", "router_settings"):
            for key, advice in _ADVICE.items():
                root.at(section).at(key).leave(advice)
    limits = read_limits(main, deployments) if deployments else {}

    keys = [upstream.get("api_key", {}) for upstream in builder.upstreams.values()]
    profile = {"limits": limits} if limits else {}
    return Imported(
        settings={"upstreams": builder.upstreams, "models": builder.models, "profiles": {PROFILE: profile}},
        secrets=builder.secrets,
        variables=sorted({key["env"] for key in keys if "env" in key}),
        remarks=[remark for file in files for remark in sorted(file.remarks())],
    )


def _read_files(path: Path) -> list[SourceFile]:
    variables: dict[str, str] = {}
    files = [SourceFile(path, variables)]
    for included in files[0].root.at("include").items():
        files.append(SourceFile(path.parent / included.text, variables))
        included.carry()
    for file in files:
        for name, entry in file.root.at("environment_variables").by_key().items():
            if entry.text and entry.variable is None:
                variables[name] = entry.text
            entry.carry("is used where a model names it, and is not set in the gateway's environment")
    return files


def _read_deployments(roots: list[Entry]) -> list[Deployment]:
    credentials = {}
    for root in roots:
        for entry in root.at("credential_list").items():
            credentials[entry.at("credential_name").text] = entry.at("credential_values")
            entry.at("credential_name").carry()

    defaults: Json = {}
    for section in (roots[0].at("litellm_settings"), roots[0].at("router_settings")):  # The router's settings win.
        if (retries := section.at("num_retries").take(parse_retries)) is not None:
            defaults["retries"] = retries
        if seconds := section.at("request_timeout", "timeout").take(parse_seconds):
            defaults["timeouts"] = {"total_seconds": seconds}

    deployments = []
    for root in roots:
        for entry in root.at("model_list").items():
            try:
                deployments.append(read_deployment(entry, credentials, defaults))
            except ValueError as error:
                entry.leave(f"the model {entry.at('model_name').text!r} is left out: {error}")
    return deployments


def _read_fallbacks(root: Entry, builder: _Builder) -> None:
    rules: list[tuple[str, Entry]] = []  # the models that each is for, and its list of fallbacks
    for section in (root.at("litellm_settings"), root.at("router_settings")):
        for rule in section.at("fallbacks").items():
            rules += rule.by_key().items()
        rules.append(("*", section.at("default_fallbacks")))
    with_own_rule = {name for name, _ in rules}

    for name, targets in rules:
        if name != "*" and name not in builder.members:
            targets.leave("that model was not carried over")
            continue
        others = []
        for target in targets.items():
            if target.text in builder.members:
                others.append(target.text)
                target.carry()
            else:
                target.leave("that is not a model that was carried over")
        models = {name}
        if name == "*":
            models = builder.members.keys() - with_own_rule
        for model in models:
            builder.add_fallbacks(model, others)


def _read_aliases(root: Entry, builder: _Builder) -> None:
    aliases = root.at("router_settings").at("model_group_alias").by_key()
    aliases |= root.at("litellm_settings").at("model_alias_map").by_key()
    for alias, entry in aliases.items():
        target = entry.at("model") or entry
        if target.text in builder.members and alias not in builder.models:
            builder.models[alias] = dict(builder.models[target.text])
            target.carry()
        else:
            entry.leave("its model was not carried over, or a model has the same name")


def _differs_only_in_url(one: Deployment, other: Deployment) -> bool:
    return (one.key, one.upstream, one.model) == (other.key, other.upstream, other.model)


def _free_name(stem: str, taken: set[str]) -> str:
    """Return the first of `stem`, `stem-2`, `stem-3` and so on that is not taken."""
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
