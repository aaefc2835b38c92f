"""`python -m tests.fuzz TARGET [libFuzzer's flags]`. A finding goes to a file; give that to replay it."""

import sys

import atheris

with atheris.instrument_imports(include=["cachewall", "cachewall_wire"]):
    from tests.fuzz.targets import TARGETS

target = TARGETS[sys.argv.pop(1)]
atheris.Setup(
    [sys.argv[0], "-len_control=0", "-max_len=512", "-timeout=20", *sys.argv[1:]],
    lambda data: target(atheris.FuzzedDataProvider(data)),
)
atheris.Fuzz()
