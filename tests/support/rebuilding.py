"""The request that would go upstream, built without a gateway."""

from cachewall.calls.outbound import Walls, apply_walls, rebuild
from cachewall.config.policy import ReplicaConfig
from cachewall.config.settings import Upstream
from cachewall.dialects.table import DIALECTS
from cachewall.providers.kinds import KINDS
from cachewall.upstreams.routes import Route
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition

KEYRING, OWN, OTHER = Keyring("s" * 32), Partition("a", ("tenant", "a")), Partition("b", ("tenant", "b"))


def route_of(kind, allow_fields=()):
    upstream = Upstream(kind, (ReplicaConfig("http://x"),), allow_fields=allow_fields)
    return Route("chat", "served", "pool", upstream, KINDS[kind], (), None, None, False)


def build(dialect, request, kind="vllm", force_stream=False, redactor=None, allow_fields=(), **walls):
    walls = Walls(KEYRING, OWN, **{"salt": True, "marker": False, "scan": True, **walls})
    route = route_of(kind, allow_fields)
    rebuilt = rebuild(DIALECTS[dialect], request, route, KEYRING, walls.routing_partition or OWN, redactor)
    return apply_walls(rebuilt, route, walls, force_stream=force_stream)


def form_of(dialect, request, kind, allow_fields=()):
    return rebuild(DIALECTS[dialect], request, route_of(kind, allow_fields), KEYRING, OWN, None).form
