"""All that one process knows of its routes' isolation, put together."""

from cachewall.isolation.deadlines import Deadlines
from cachewall.isolation.engines import Engines
from cachewall.isolation.status import Statuses
from cachewall.isolation.use import Use
from cachewall.state.facts import Facts
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Fleet


class Isolation:
    def __init__(self, facts: Facts, fleet: Fleet, client: UpstreamClient) -> None:
        self.engines = Engines(facts, fleet, client)
        self.statuses = Statuses(facts, fleet, self.engines)
        self.deadlines = Deadlines(facts, fleet, self.engines)
        self.use = Use(facts)
