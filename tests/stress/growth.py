"""How the gateway's time and memory grow with each costly request and reply."""

from typing import NamedTuple

from tests.stress.abusers import costly_request, exchange
from tests.stress.costly_inputs import EXCHANGES

# Ten times the input may cost this many times as much. The rest allows for noise, and for caches that it outgrows.
MOST_GROWTH = 15
_LEAST_CPU_S = 0.1  # Smaller figures are mostly noise, and count as these.
_LEAST_BYTES = 16 * 2**20


class Cost(NamedTuple):
    cpu_seconds: float
    memory_bytes: int


class Growth(NamedTuple):
    usual: Cost
    tenfold: Cost

    @property
    def is_linear(self):
        cpu_ratio = self.tenfold.cpu_seconds / max(self.usual.cpu_seconds, _LEAST_CPU_S)
        memory_ratio = self.tenfold.memory_bytes / max(self.usual.memory_bytes, _LEAST_BYTES)
        return max(cpu_ratio, memory_ratio) <= MOST_GROWTH


def run(target):
    """Return each exchange's growth, by its name. The quiet tenant must not be running, as its calls would count."""

    def cost(name, scale):
        request = costly_request(name, scale)
        said, cpu_seconds, memory_bytes = target.measure(exchange(target.address, request, reads="all"))
        if said != str(EXCHANGES[name](0).status):
            raise RuntimeError(f"{name} got {said}")
        return Cost(cpu_seconds, memory_bytes)

    return {name: Growth(cost(name, 1), cost(name, 10)) for name in EXCHANGES}
