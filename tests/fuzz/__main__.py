"""`python -m tests.fuzz TARGET [libFuzzer's flags]`, or alone for the list. Give a finding's file to replay it."""

import sys

import atheris

with atheris.instrument_imports(include=["cachewall", "cachewall_wire"]):
    from tests.fuzz.targets import TARGETS

if not sys.argv[1:]:
    print(*TARGETS, sep="\n")
    sys.exit()
target = TARGETS[sys.argv.pop(1)]
# The peak resident size is inherited from whatever started this, so single allocations are bounded instead.
limits = ["-max_len=512", "-timeout=20", "-rss_limit_mb=0", "-malloc_limit_mb=1024"]
atheris.Setup(
    [sys.argv[0], "-len_control=0", *limits, *sys.argv[1:]], lambda data: target(atheris.FuzzedDataProvider(data))
)
atheris.Fuzz()
