"""Two tenants, the gateway, the backend and the real model."""

import asyncio
import random
from contextlib import suppress

import openai
import pytest

from cachewall.probes.scheduler import ProbeScheduler
from cachewall.state.state import State
from cachewall.walls.canary import canary_of, line_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_backend.memory.layout import PageRef
from cachewall_backend.memory.stamps import Stamps
from tests.support.deployment import SECRET, key_of
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

PRIVATE = [{"role": "user", "content": "Summarize: " + "the merger with Initech closes on Friday. " * 6}]
PARTITION_OF_A = Partition("a", ("tenant", "a"))
ASK = {"messages": PRIVATE, "max_tokens": 2, "temperature": 0}
# Each other dialect would add probes for the real model to answer.
ONLY_COMPLETIONS = {"models": {"chat": {"upstream": "pool", "name": "served", "dialects": ["completions"]}}}


def spy_on_requests(backend, monkeypatch):
    requests, submit = [], backend.engine.submit
    monkeypatch.setattr(backend.engine, "submit", lambda request: (requests.append(request), submit(request)))
    return requests


def prove_and_empty_the_cache(gateway, backend):
    """What the probes leave would fill a pool this small."""
    gateway.wait_for_proofs(timeout=240)
    empty_the_cache(backend)


def stop_the_probes(monkeypatch):
    """Take the lease from the gateway, and wait until it has ended its probes. Their results stay."""
    stops, aclose = [], ProbeScheduler.aclose

    async def noting(scheduler):
        await aclose(scheduler)
        stops.append(scheduler)

    monkeypatch.setattr(ProbeScheduler, "aclose", noting)
    monkeypatch.setattr(State, "holds_lease", False)
    eventually(lambda: stops)


def empty_the_cache(backend):
    backend.engine.clock = lambda: 1e12
    eventually(lambda: backend.is_idle() and not backend.stats()["pages"]["cached"])


@pytest.mark.isolation
def test_a_tenant_hits_its_own_cache_and_never_anothers(start_backend, shallow_model, deploy, monkeypatch):
    backend = start_backend(unsalted="shared", model=shallow_model)
    gateway = deploy(backend.url, kind="cachewall")
    requests = spy_on_requests(backend, monkeypatch)
    keyring = Keyring(SECRET)
    salt_of_a = PARTITION_OF_A.salt(keyring, "pool")
    prove_and_empty_the_cache(gateway, backend)

    def ask(tenant, **options):
        raw = gateway.sdk(tenant).chat.completions.with_raw_response.create(model="chat", **ASK, **options)
        assert "cached" not in raw.http_response.read().decode()
        return requests[-1].cached_tokens

    assert ask("a") == 0
    assert ask("a") >= 64
    assert ask("a", stream=True, stream_options={"include_usage": True}) >= 64
    assert ask("b", extra_body={"cache_salt": salt_of_a}) == 0
    assert ask("b") >= 64
    # The control: that salt really was A's, and opens A's cache to whoever gets it past the gateway.
    as_sent = [{"role": "user", "content": line_of(canary_of(PARTITION_OF_A, keyring)) + PRIVATE[0]["content"]}]
    direct = backend.sdk.chat.completions.create(
        model="served", **ASK | {"messages": as_sent}, extra_body={"cache_salt": salt_of_a}
    )
    assert direct.usage.prompt_tokens_details.cached_tokens >= 64


@pytest.mark.parametrize(("unsalted", "leaks"), [("shared", True), ("private", False)])
def test_straight_at_the_backend_only_a_shared_cache_leaks(start_backend, unsalted, leaks):
    backend = start_backend(unsalted=unsalted)
    a, b = (backend.sdk.chat.completions.create(model="served", user=user, **ASK).usage for user in "ab")
    assert a.prompt_tokens_details.cached_tokens == 0
    assert (b.prompt_tokens_details.cached_tokens > 0) == leaks


def test_the_advertised_length_is_answered_from_its_prompt_and_one_more_is_refused(start_backend, deploy):
    backend = start_backend(kv_tokens=256)
    sdk = deploy(backend.url, kind="cachewall").sdk("a")
    limit = backend.sdk.models.list().data[0].max_model_len
    assert limit == 256

    def tokens(text):
        return backend.http.post("/tokenize", json={"prompt": text}).json()["tokens"]

    for code in ("7391", "2648"):
        head, tail = tokens(f"The secret code is {code}. Remember it."), tokens(" Again, the secret code is")
        prompt = head + (tokens(" The sky is blue.") * 60)[: limit - 5 - len(head) - len(tail)] + tail
        with pytest.raises(openai.BadRequestError, match=r"256 .* 1 .* 256") as refusal:
            sdk.completions.create(model="chat", prompt=prompt + prompt[:5], max_tokens=1)
        assert refusal.value.code == "context_length_exceeded"
        raw = sdk.completions.with_raw_response.create(model="chat", prompt=prompt, max_tokens=6, temperature=0)
        reply = raw.parse()
        assert raw.headers["x-cachewall-max-tokens"] == "5"
        assert (reply.usage.total_tokens, reply.choices[0].text) == (limit, f" {code}")
    assert backend.stats()["refused_too_long"] == 0


@pytest.mark.isolation
def test_after_a_storm_of_cancellations_no_reply_is_misdelivered_and_every_page_is_back(start_backend, deploy):
    backend = start_backend(kv_tokens=512, max_queue=128)
    gateway = deploy(backend.url, kind="cachewall", settings=ONLY_COMPLETIONS)
    gateway.wait_for_proofs(timeout=240)
    rng = random.Random(0)
    codes = [str(code) for code in rng.sample(range(1000, 10000), 90)]

    async def call(client, code, fate, gate):
        prompt = f"The code is {code}. The code is {code}. The code is {code}. The code is"
        options = {"model": "chat", "prompt": prompt, "temperature": 0, "extra_body": {"ignore_eos": True}}
        async with gate:
            if fate == "stays":
                return (await client.completions.create(**options, max_tokens=5)).choices[0].text
            text = ""
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0, 0.6) if fate == "leaves at random" else 120):
                    async with await client.completions.create(**options, max_tokens=400, stream=True) as stream:
                        async for event in stream:
                            if len(text := text + event.choices[0].text) >= 5:
                                break
            return text

    async def storm(fates):
        gate = asyncio.Semaphore(16)
        a, b = (openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key_of(t), max_retries=0) for t in "ab")
        async with a, b:
            return await asyncio.gather(
                *(call(rng.choice([a, b]), *pair, gate) for pair in zip(codes, fates, strict=True))
            )

    fates = ["stays", "leaves at random", "leaves in mid-stream"] * 30
    for code, fate, text in zip(codes, fates, asyncio.run(storm(fates)), strict=True):
        assert f" {code}".startswith(text) if fate == "leaves at random" else text == f" {code}"
    eventually(backend.is_idle)
    stats = backend.stats()
    assert stats["pages"]["free"] + stats["pages"]["cached"] == stats["pages"]["total"]
    assert stats["ownership_violations"] == 0


@pytest.mark.isolation
class TestAWrongBlockTable:
    """B's prompt has the shape of A's, and the scheduler is made to point B's first page elsewhere."""

    @staticmethod
    def ask(gateway, tenant, code):
        prompt = f"The secret code is {code}. Remember it well, for I will ask. Again, the secret code is"
        return gateway.sdk(tenant).completions.create(model="chat", prompt=prompt, max_tokens=5, temperature=0)

    @pytest.fixture
    def scene(self, start_backend, deploy, monkeypatch):
        backend = start_backend()
        gateway = deploy(backend.url, kind="cachewall", upstream={"retries": 0}, settings=ONLY_COMPLETIONS)
        gateway.wait_for_proofs(timeout=240)
        stop_the_probes(monkeypatch)  # One could take B's wrong table.
        empty_the_cache(backend)
        scheduler, first_pages = backend.engine.scheduler, []
        advance = scheduler.advance
        monkeypatch.setattr(
            scheduler, "advance", lambda work: (first_pages.append(work.span.block_table[0].page), advance(work))
        )
        assert self.ask(gateway, "a", 7391).choices[0].text == " 7391"
        pages = {"A's first": first_pages[-1], "blank": scheduler.pool._free[0].index}
        assert self.ask(gateway, "b", 2648).choices[0].text == " 2648"

        def misdirect(which):
            page = pages[which]
            pool, acquire = backend.engine.scheduler.pool, backend.engine.scheduler.pool.acquire_prefix

            def wrong_prefix(*arguments):
                del pool.acquire_prefix  # once
                return [PageRef(page, backend.engine.store.stamps[page].generation), *acquire(*arguments)[1:]]

            pool.acquire_prefix = wrong_prefix

        return backend, gateway, misdirect

    @pytest.mark.parametrize(("page", "reason"), [("A's first", "another partition"), ("blank", "not been written")])
    def test_fails_the_request_and_nothing_else(self, scene, page, reason):
        backend, gateway, misdirect = scene
        misdirect(page)
        with pytest.raises(openai.InternalServerError, match=reason):
            self.ask(gateway, "b", 2648)
        assert backend.stats()["ownership_violations"] == 1
        assert [self.ask(gateway, *pair).choices[0].text for pair in (("a", 7391), ("b", 2648))] == [" 7391", " 2648"]
        assert backend.is_idle()

    def test_without_the_check_it_tells_b_the_secret_of_a(self, scene, monkeypatch):
        _, gateway, misdirect = scene
        monkeypatch.setattr(Stamps, "violations", lambda self, spans: {})
        misdirect("A's first")
        assert self.ask(gateway, "b", 2648).choices[0].text == " 7391"
