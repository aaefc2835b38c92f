"""`python -m tests.fuzz TARGET [libFuzzer's flags]`, or alone for the list. Give a finding's file to replay it.

The target `all` runs each in turn. They share the instrumented imports, which take longer than a short run.
"""

import multiprocessing
import sys

import atheris

with atheris.instrument_imports(include=["cachewall", "cachewall_wire"]):
    from tests.fuzz.targets import TARGETS

# The peak resident size is inherited from whatever started this, so single allocations are bounded instead.
LIMITS = ["-max_len=512", "-timeout=20", "-rss_limit_mb=0", "-malloc_limit_mb=1024"]


def fuzz(target, flags):
    """libFuzzer ends the process."""
    arguments = [sys.argv[0], "-len_control=0", *LIMITS, *flags]
    atheris.Setup(arguments, lambda data: target(atheris.FuzzedDataProvider(data)))
    atheris.Fuzz()


def fuzz_all(flags):
    """Exit with the names of the targets that failed, if any did."""
    failed = []
    for name, target in TARGETS.items():
        print(f"Fuzzing {name}", file=sys.stderr, flush=True)
        child = multiprocessing.get_context("fork").Process(target=fuzz, args=(target, flags))
        child.start()
        child.join()
        if child.exitcode != 0:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


match sys.argv[1:]:
    case []:
        print(*TARGETS, sep="\n")
    case ["all", *flags]:
        fuzz_all(flags)
    case [name, *flags]:
        fuzz(TARGETS[name], flags)
