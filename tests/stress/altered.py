"""`cachewall` with something changed from outside: `python -m tests.stress.altered CHANGE ARGUMENTS...`."""

import math
import sys

from cachewall.cli.main import main
from cachewall.upstreams import connection as upstream_connection
from cachewall.upstreams import llhttp_transport
from cachewall.upstreams.idle_pool import PoolKey
from cachewall.walls.partition import Partition
from cachewall_wire import body, connection


def impatient():
    connection.HEAD_TIMEOUT_S = body.BODY_TIMEOUT_S = connection.SEND_TIMEOUT_S = 3


def shared_pool():
    """All partitions share the connections to an upstream, which carry any number of requests."""
    upstream_connection.MAX_REQUESTS = math.inf
    upstream_connection.Connection._may_be_a_repeat = lambda _: False
    everyone = Partition("everyone", ("tenant", "everyone"))
    llhttp_transport.PoolKey = lambda partition, origin: PoolKey(everyone, origin)


if __name__ == "__main__":
    {"impatient": impatient, "shared-pool": shared_pool}[sys.argv.pop(1)]()
    main()
