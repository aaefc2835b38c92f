"""What must hold of each parser for any input. Each takes atheris's data provider."""

import asyncio
import copy
import json
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from cachewall.calls.outbound import Walls, apply_walls, rebuild
from cachewall.calls.size import estimate
from cachewall.config.load import load_config
from cachewall.config.problems import ConfigError
from cachewall.dialects.plain_chat import as_plain_chat
from cachewall.dialects.sse import EventParser
from cachewall.dialects.table import DIALECTS
from cachewall.providers.unsafe_fields import UNSAFE_FIELDS
from cachewall.sharing.resources import Resources, Sharing
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.walls.canary import LeakError, canary_of
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.keyring import Keyring
from cachewall.walls.ownership import Sealer
from cachewall.walls.partition import Partition
from cachewall.walls.redaction import redactor_for
from cachewall_wire.body import parse_object
from cachewall_wire.errors import ApiError
from tests.support.deployment import SECRET, Deployment
from tests.support.requests import rich

KEYRING = Keyring(SECRET)
OWN, OTHER = (Partition(name, ("tenant", name)) for name in "ab")
REQUESTS = {name: rich(name) for name in DIALECTS}
WORDS = sorted(
    {
        *re.findall(r'"(\w+)"', json.dumps(REQUESTS)),
        *UNSAFE_FIELDS,
        *(key for one in DIALECTS.values() for key in one.request_fields),
    }
)
POLICY = (Path(__file__).parents[2] / "policies/every-key.yaml").read_bytes()
FOLDER = tempfile.TemporaryDirectory()


@cache
def deployment():
    return Deployment(Path(FOLDER.name), "http://127.0.0.1:1/v1", tenants={"a": {"profile": "strict"}})


@cache
def snapshot():
    return ConfigSnapshot(load_config(deployment().path)), asyncio.new_event_loop()


def pieces(given, whole):
    cuts = sorted(given.ConsumeIntInRange(0, len(whole)) for _ in range(given.ConsumeIntInRange(0, 6)))
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True) if start < end]


def value_of(given, depth=0):
    kind = given.ConsumeIntInRange(0, 5 if depth > 2 else 7)
    if kind < 6:
        return [
            lambda: given.PickValueInList([None, True, False, "", 0, -1, 1.5, 2**64, 1e308]),
            lambda: given.ConsumeInt(4),
            lambda: given.ConsumeUnicodeNoSurrogates(12),
            lambda: given.PickValueInList(WORDS),
            list,
            dict,
        ][kind]()
    items = [value_of(given, depth + 1) for _ in range(given.ConsumeIntInRange(1, 3))]
    return items if kind == 6 else {given.PickValueInList(WORDS): item for item in items}


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def sse(given):
    """However the bytes are split, the events are the same."""
    data = given.ConsumeBytes(given.ConsumeIntInRange(0, 200))
    for short, long in ((b"\1", b"data:"), (b"\2", b"event:"), (b"\3", b"\xef\xbb\xbf")):
        data = data.replace(short, long)
    parser = EventParser()
    assert [event for piece in pieces(given, data) for event in parser.feed(piece)] == EventParser().feed(data)


def requests(given):
    """A request is refused in so many words, or goes upstream with our salt and no unsafe field of the tenant's."""
    dialect = DIALECTS[given.PickValueInList(list(DIALECTS))]
    request = copy.deepcopy(REQUESTS[dialect.name])
    for _ in range(given.ConsumeIntInRange(1, 4)):
        place = given.PickValueInList(list(containers(request)))
        keys = list(place) if isinstance(place, dict) else list(range(len(place)))
        if keys and (action := given.ConsumeIntInRange(0, 3)):
            key = given.PickValueInList(keys)
            place.pop(key) if action == 1 else place.__setitem__(key, value_of(given))
        elif isinstance(place, dict):
            place[given.PickValueInList(WORDS)] = value_of(given)
    found, loop = snapshot()
    policy = found.config.policies["a"]
    walls = Walls(KEYRING, OWN, True, given.ConsumeBool(), plant=True)
    with suppress(ApiError):
        request = parse_object(json.dumps(request).encode())
        dialect.user(request)
        route = found.route(policy, "chat")
        rebuilt = rebuild(dialect, request, route, KEYRING, OWN, redactor_for(policy.redact))
        call = apply_walls(rebuilt, route, walls, force_stream=False)
        sent = json.loads(call.http.body)
        assert sent.pop("cache_salt") == OWN.salt(KEYRING, "pool")
        assert not sent.keys() & UNSAFE_FIELDS.keys() - dialect.request_fields.keys()
        assert not dialect.markable or canary_of(OWN, KEYRING) in json.dumps(as_plain_chat(dialect.name, sent))
        dialect.opening(request)
        loop.run_until_complete(estimate(call, Resources(Sharing(), "a")))


def policies(given):
    """A file is read, or refused with its place."""
    lines = POLICY.splitlines(keepends=True)
    for _ in range(given.ConsumeIntInRange(1, 3)):
        at, text = given.ConsumeIntInRange(0, len(lines) - 1), given.ConsumeBytes(given.ConsumeIntInRange(0, 40))
        lines[at] = (lines[at].partition(b":")[0] + b": " if given.ConsumeBool() else b"") + text + b"\n"
    (deployment().folder / "policies/fuzzed.yaml").write_bytes(b"".join(lines))
    try:
        load_config(deployment().path)
    except ConfigError as error:
        assert error.problems and all(".yaml" in str(problem) for problem in error.problems)


def ids(given):
    """An id opens only as it was sealed, and only for its tenant."""
    name, sealer = given.ConsumeUnicodeNoSurrogates(40), Sealer(KEYRING, "a")
    sealed = sealer.seal(name, bytes(8), "chat", given.ConsumeIntInRange(0, 2**32))
    assert sealer.open(sealed).upstream_id == name and Sealer(KEYRING, "b").open(sealed) is None
    start, length = given.ConsumeIntInRange(0, len(sealed)), given.ConsumeIntInRange(0, 4)
    changed = sealed[:start] + given.ConsumeUnicodeNoSurrogates(8) + sealed[start + length :]
    assert sealer.open(changed) is None or changed.partition("_")[2] == sealed.partition("_")[2]


def canaries(given):
    """Text passes unchanged, and no whole foreign canary passes, however either is split."""
    before, after, gap = (given.ConsumeUnicodeNoSurrogates(30) for _ in range(3))
    canary = re.sub(r"[^\W_]", "", gap).join(pieces(given, canary_of(OTHER, KEYRING))) * given.ConsumeBool()
    if any(canary_of(one, KEYRING)[18:] in re.sub(r"[\W_]", "", before + after).lower() for one in (OWN, OTHER)):
        return  # The fuzzer can read a genuine canary off the comparisons, and that is no ordinary text.
    text, scanner, passed = before + canary + after, CanaryScanner(KEYRING, OWN, b""), ""
    try:
        for piece in pieces(given, text):
            passed += scanner.feed(0, piece)
    except LeakError:
        assert canary and canary not in passed
    else:
        assert not canary and passed + "".join(tail for _, tail in scanner.flush(lambda _: True)) == text


TARGETS = {target.__name__: target for target in (sse, requests, policies, ids, canaries)}
