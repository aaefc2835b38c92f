"""The machine that a benchmark runs on."""

import os
import platform
import resource
from pathlib import Path


def describe() -> str:
    """Return one line that names the processor, the number of cores and the version of Python."""
    return f"{_processor_name()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def allow_many_connections() -> None:
    """Raise the limit on open files as far as the system allows."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.machine()
