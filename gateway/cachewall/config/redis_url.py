"""The URL of a Redis store: of one server, of the sentinels that watch one, or of a cluster."""

import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import parse_qsl, unquote, urlencode

from cachewall.config.values import Address, RedisUrl, split_url

Topology = Literal["single", "sentinel", "cluster"]

_URL = re.compile(
    r"(?P<scheme>rediss?)(\+(?P<topology>sentinel|cluster))?://"
    r"(?P<credentials>[^/?#]*@)?(?P<hosts>[^/?#@]+)(?P<path>/[^?#]*)?(\?(?P<query>[^#]*))?#?"
)
_DATABASE_PATH = re.compile(r"(/(?P<database>\d*))?")
_SENTINEL_PATH = re.compile(r"/(?P<primary>[^/]+)(/(?P<database>\d*))?")
_REDIS_PORT = 6379
_SENTINEL_PORT = 26379
_OWN_OPTIONS = ("replicas", "sentinel_username", "sentinel_password")
_FORMS = {
    "single": "a folder, or redis://[USER:PASSWORD@]HOST[:PORT][/DB]",
    "sentinel": "redis+sentinel://[USER:PASSWORD@]HOST[:PORT][,HOST...]/PRIMARY_NAME[/DB]",
    "cluster": "redis+cluster://[USER:PASSWORD@]HOST[:PORT][,HOST...][/NUMBER]",
}


@dataclass(frozen=True)
class RedisLocation:
    """The parts of a Redis URL."""

    topology: Topology
    uses_tls: bool
    addresses: tuple[Address, ...]  # of the server, of the sentinels, or of some of the cluster's nodes
    database: int  # A cluster has no databases, so there this number is a part of each key.
    primary_name: str  # by which the sentinels know it
    replicas: int | None  # how many must have an important write, if the URL says
    sentinel_username: str | None
    sentinel_password: str | None = field(repr=False)
    credentials: str = field(repr=False)  # as written, with the `@`
    options: str = field(repr=False)  # the part of the query that is for redis-py

    def server_url(self, address: Address) -> str:
        """Return the URL by which redis-py reaches one server."""
        scheme = "rediss" if self.uses_tls else "redis"
        host = f"[{address.host}]" if ":" in address.host else address.host
        database = 0 if self.topology == "cluster" else self.database
        return f"{scheme}://{self.credentials}{host}:{address.port}/{database}?{self.options}"


def parse_redis_url(text: str) -> RedisUrl:
    """Check a Redis URL, and put its scheme in lower case. The error does not repeat it."""
    scheme, separator, rest = text.partition("://")
    url = scheme.lower() + separator + rest
    split_redis_url(url)
    return RedisUrl(url)


def split_redis_url(url: str) -> RedisLocation:
    """Split a URL whose scheme is in lower case. Raises `ValueError`, which does not repeat it."""
    topology = _topology_of(url)
    wrong_form = ValueError(f"expected {_FORMS[topology]} with the password percent-encoded")
    parts = _URL.fullmatch(url)
    if parts is None:
        raise ValueError(f"{wrong_form}; the other schemes are rediss, redis[s]+sentinel and redis[s]+cluster")
    hosts = parts["hosts"].split(",")
    if topology == "single" and len(hosts) > 1:
        raise ValueError("several hosts need the scheme redis+sentinel:// or redis+cluster://")
    default_port, path_pattern = _REDIS_PORT, _DATABASE_PATH
    if topology == "sentinel":
        default_port, path_pattern = _SENTINEL_PORT, _SENTINEL_PATH
    addresses = [_parse_host(host, default_port) for host in hosts]
    path = path_pattern.fullmatch(parts["path"] or "")
    if path is None or None in addresses:
        raise wrong_form

    options = dict(reversed(parse_qsl(parts["query"] or "")))  # As in redis-py, the first of a name counts.
    replicas, sentinel_username, sentinel_password = (options.pop(name, None) for name in _OWN_OPTIONS)
    if replicas is not None and not re.fullmatch(r"[0-9]{1,2}", replicas):
        raise ValueError("the option `replicas` is not a whole number from 0 to 99")
    if topology != "sentinel" and (sentinel_username or sentinel_password):
        raise ValueError("`sentinel_username` and `sentinel_password` need the scheme redis+sentinel://")
    if topology == "cluster" and "db" in options:
        raise ValueError("a cluster has no `db`; to share one, give each deployment its own /NUMBER")
    return RedisLocation(
        topology=topology,
        uses_tls=parts["scheme"] == "rediss",
        addresses=tuple(filter(None, addresses)),
        database=int(path["database"] or 0),
        primary_name=unquote(path.groupdict().get("primary", "")),
        replicas=None if replicas is None else int(replicas),
        sentinel_username=sentinel_username,
        sentinel_password=sentinel_password,
        credentials=parts["credentials"] or "",
        options=urlencode(options),
    )


def _topology_of(url: str) -> Topology:
    scheme = url.partition(":")[0]
    if scheme.endswith("+sentinel"):
        return "sentinel"
    if scheme.endswith("+cluster"):
        return "cluster"
    return "single"


def _parse_host(text: str, default_port: int) -> Address | None:
    parts = split_url(f"redis://{text}", schemes=("redis",))
    if parts is None or parts.hostname is None:
        return None
    return Address(parts.hostname, parts.port or default_port)
