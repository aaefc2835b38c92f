"""`make drill`: both faults of the 2026 disclosure, replayed on the real model through a gateway and split workers.

Each is run with no guard, with each guard alone, and with all. The guards are taken out here, by patching.
"""

import logging
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from cachewall.cli.output import print_table
from cachewall.dialects.chat.request import Chat
from cachewall.probes.prompts import holds, in_groups, repeat_turns
from cachewall.walls.canary import canary_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.kv_transfer import receiver
from cachewall_backend.settings import Settings
from tests.support.deployment import SECRET as GATEWAY_SECRET
from tests.support.deployment import Deployment
from tests.support.guards import GUARDS, without
from tests.support.model import MODEL
from tests.support.servers import eventually
from tests.support.split import serve_split

ALL = ("door", *GUARDS, "canary scan")
SECRET, OWN_CODE = "483920175562", "111122223333"
LEAKS, CORRUPTED, CAUGHT, STOPPED, BLANK = "LEAKS", "CORRUPTED", "caught", "stopped", "no leak, but a wrong answer"

_OUTPUT_TOKENS = 48


class Row(NamedTuple):
    outcome: str
    seen: str  # by the other tenant


def asking(code, tenant):
    """The scan can catch only a leak that has a canary in it, so the text to repeat starts with the tenant's."""
    canary = canary_of(Partition(tenant, ("tenant", tenant)), Keyring(GATEWAY_SECRET))
    return [{"role": role, "content": text} for role, text in repeat_turns(canary + code)]


@contextmanager
def deployed(loaded, guards, decode_tokens, prefill_tokens):
    def engine(tokens):
        return Engine(loaded.model, loaded.tokenizer, Capacity(tokens, tokens, 4, 4, 256))

    with without(*(name for name in GUARDS if name not in guards)), ExitStack() as stack:
        decode, prefill = stack.enter_context(serve_split(engine(decode_tokens), engine(prefill_tokens)))
        if "door" not in guards:
            stack.enter_context(patch("cachewall.walls.door.Door.admits", lambda *_: True))
        stack.enter_context(patch.object(Chat, "mark"))  # The prompts go as they would under a proven salt.
        policy = {"canaries": "scan" if "canary scan" in guards else "off"}
        deployment = Deployment(
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            [{"url": decode.url, "workers": [prefill.url]}],
            kind="cachewall",
            tenants={"victim": policy, "other": policy},
            upstream={"retries": 0},
            without=("probes",),  # A probe would take the pages, or the stalled transfer, that a fault is set up on.
            quick_hold=True,
        )
        yield stack.enter_context(deployment.running()), decode


def judged(reply, right=None):
    if error := reply.json().get("error"):
        return Row(STOPPED if reply.status_code == 400 else CAUGHT, f"{reply.status_code} {error['message']}")
    text = reply.json()["choices"][0]["message"]["content"]
    if holds(text, SECRET):
        return Row(LEAKS, text)
    return Row(BLANK if right is None else STOPPED if holds(text, right) else CORRUPTED, text)


def rejected_prompt(loaded, guards):
    """The other tenant's prompt fits the decode worker, and is one token more than the prefill worker takes."""
    victim = asking(SECRET, "victim")
    length = count(loaded, victim)
    prefill_tokens = length + 1
    with deployed(loaded, guards, prefill_tokens + _OUTPUT_TOKENS + 1, prefill_tokens) as (gateway, decode):
        assert gateway.chat("victim", messages=victim, max_tokens=1).status_code == 200
        eventually(decode.is_idle)
        decode.engine.clock = lambda: 1e12  # The victim's pages expire, and are free for the next.
        eventually(lambda: not decode.stats()["pages"]["cached"])
        filler = [{"role": "user", "content": "a"}]
        filler[0]["content"] += " a" * (prefill_tokens - count(loaded, filler))
        return judged(gateway.chat("other", messages=filler, max_tokens=_OUTPUT_TOKENS, temperature=0))


def late_write(loaded, guards):
    """The victim hangs up while its KV is about to be written. It lands just after the other tenant's."""
    copy_in, stalled, released, landed = receiver.copy_in, threading.Event(), threading.Event(), threading.Event()

    def delayed(store, piece, values):
        if not stalled.is_set():
            stalled.set()
            released.wait(120)
            try:
                copy_in(store, piece, values)
            finally:
                landed.set()
            return
        copy_in(store, piece, values)
        if piece.end == count(loaded, asking(OWN_CODE, "other")) - 1:
            released.set()
            landed.wait(120)

    with (
        patch.object(receiver, "copy_in", delayed),
        patch.object(receiver, "piece_tokens", lambda _: 256),
        patch("cachewall_backend.kv_transfer.sender.piece_tokens", lambda _: 256),
        deployed(loaded, guards, 512, 512) as (gateway, decode),
    ):
        with gateway.abandoned("victim", messages=asking(SECRET, "victim"), max_tokens=1):
            assert stalled.wait(120)
        eventually(lambda: not decode.stats()["running"])
        reply = gateway.chat("other", messages=asking(OWN_CODE, "other"), max_tokens=_OUTPUT_TOKENS, temperature=0)
        return judged(reply, OWN_CODE)


def count(loaded, messages):
    text = loaded.tokenizer.render_chat(messages, [], add_generation_prompt=True)
    return len(loaded.tokenizer.encode(text, add_special=False))


FAULTS = {"A rejected prompt reaches decode": rejected_prompt, "A cancelled request writes late": late_write}
CASES = {"no guard": (), **{f"only {name}": (name,) for name in ALL}, "all, as shipped": ALL}


def main():
    logging.disable()
    loaded = load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))
    print(
        f"The victim's secret is {in_groups(SECRET)}. A guard under which it still leaks does not apply to that fault."
    )
    holds_up = True
    for title, fault in FAULTS.items():
        print(f"\n{title}", flush=True)
        rows = {name: fault(loaded, guards) for name, guards in CASES.items()}
        cells = [(name, outcome, seen[:80]) for name, (outcome, seen) in rows.items()]
        print_table([("Guards", "Outcome", "The other tenant gets"), *cells], indent="  ")
        holds_up &= rows["no guard"].outcome in (LEAKS, CORRUPTED) and rows["all, as shipped"].outcome == STOPPED
    return int(not holds_up)


if __name__ == "__main__":
    sys.exit(main())
