"""The two HTTP transports, against servers that write exact bytes."""

import asyncio
import gzip
import logging
import socket
import time
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import pytest
import trustme
import uvloop

from cachewall.config.settings import Timeouts
from cachewall.dialects.upstream_errors import ReplyTooLargeError
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.transport import (
    CLOSED_EARLY,
    CONTROL_TIMEOUTS,
    NOT_HTTP,
    REFUSED,
    Endpoint,
    TimedOutError,
    UnreachableError,
)
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError
from tests.support.standin import StandIn

TOO_LARGE = "it sent a reply that is too large"
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nmine"
STRAY = OK.replace(b"mine", b"lost")
CLOSE = None
PROBE = Partition("probe 1", ("probe", "1"))
TENANT = Partition("a", ("tenant", "a"))


def send(transport, *request):
    """Send as a caller whose connections the transport keeps: httpx's carries only an audit's probes."""
    return transport.send_for(PROBE if isinstance(transport, HttpxTransport) else TENANT, *request)


both_transports = pytest.mark.parametrize(
    "transport_class", [LlhttpTransport, partial(HttpxTransport, keep_alive=True)], ids=["llhttp", "httpx"]
)


@asynccontextmanager
async def scripted(*replies, transport_class=LlhttpTransport, heads=None, timeouts=CONTROL_TIMEOUTS):
    """Each reply is a list of pieces. Yields a function that makes a call, and the list of connections."""
    replies = iter(replies)
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                if heads is not None:
                    heads.append(head)
                for piece in next(replies):
                    writer.close() if piece is CLOSE else writer.write(piece)
                    await asyncio.sleep(0.002)

    async def call(method="POST", **headers):
        async with send(transport, Endpoint(url), method, "/", headers, None, timeouts) as response:
            return await response.body(100_000)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, aclosing(transport_class()) as transport:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield call, connections


def answers(*replies, method="POST", calls=2, **options):
    """What each call gave, and how many connections they took."""

    async def run():
        results = []
        async with scripted(*replies, **options) as (call, connections):
            for _ in range(calls):
                try:
                    results.append(await call(method))
                except ApiError as error:
                    results.append(error.status)
                await asyncio.sleep(0.05)
        return results, len(connections)

    return uvloop.run(run())


@pytest.mark.parametrize(
    ("pieces", "connections"),
    [
        ([OK], 1),
        ([bytes([byte]) for byte in OK], 1),
        ([b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n", OK], 1),
        ([b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nmi\r\n", b"2\r\nne\r\n0\r\nlate: x\r\n\r\n"], 1),
        ([b"HTTP/1.0 200 OK\r\n\r\nmi", b"ne", CLOSE], 2),
        ([OK.replace(b"OK", b"OK\r\nconnection: close")], 2),
        ([OK + STRAY], 2),
        ([OK, STRAY], 2),
        ([OK + STRAY[:9]], 2),
    ],
)
def test_every_framing_is_read_and_a_connection_is_reused_only_when_it_is_clean(pieces, connections):
    assert answers(pieces, [OK]) == ([b"mine", b"mine"], connections)


@pytest.mark.parametrize(
    "pieces",
    [
        [CLOSE],
        [OK[:-1], CLOSE],
        [b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nmi\r\n", CLOSE],
        [b"SSH-2.0\r\n"],
        [b"HTTP/1.1 200 OK\r\n", *[b"header: " + b"x" * 30_000 + b"\r\n"] * 5],
        [b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 200_000],
    ],
    ids=["nothing", "short", "no last chunk", "not HTTP", "endless head", "too large"],
)
def test_a_broken_reply_is_a_502_and_the_next_call_is_well(pieces):
    assert answers(pieces, [OK]) == ([502, b"mine"], 2)


@pytest.mark.parametrize(("method", "second"), [("GET", b"mine"), ("POST", 502)])
def test_only_a_get_is_sent_again_when_an_idle_connection_closes(method, second):
    assert answers([OK], [CLOSE], [OK], method=method)[0] == [b"mine", second]


@both_transports
def test_a_connection_that_we_asked_to_close_is_not_used_again(transport_class):
    async def run():
        async with scripted([OK, b"", CLOSE], [OK], transport_class=transport_class) as (call, connections):
            return [await call(connection="close"), await call()], len(connections)

    assert uvloop.run(run()) == ([b"mine", b"mine"], 2)


@both_transports
def test_a_header_cannot_start_another(transport_class):
    async def run():
        async with scripted([OK], transport_class=transport_class) as (call, connections):
            with pytest.raises(ApiError, match="control character"):
                await call(name="x\r\nother: y")
            assert not connections

    uvloop.run(run())


@pytest.mark.parametrize(
    ("trusted", "host", "reached"),
    [(True, "pool.example.com", True), (True, "other.example.com", False), (False, "pool.example.com", False)],
)
@both_transports
def test_tls_checks_the_authority_and_the_name(transport_class, trusted, host, reached, tmp_path, monkeypatch):
    authority = trustme.CA()
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    async def call(port):
        endpoint = Endpoint.at(f"https://{host}:{port}", "127.0.0.1")
        with suppress(UnreachableError):
            async with (
                aclosing(transport_class()) as transport,
                send(transport, endpoint, "POST", "/v1/chat/completions", {}, b"{}", CONTROL_TIMEOUTS) as response,
            ):
                return b"choices" in await response.body()
        return False

    with StandIn(certificate=authority.issue_cert("pool.example.com")) as server:
        assert uvloop.run(call(server.port)) == reached == bool(server.seen)


def failure(*pieces, **options):
    """Return the error of one call to a server that answers with `pieces`."""

    async def run():
        async with scripted(pieces, **options) as (call, _):
            with pytest.raises(ApiError) as raised:
                await call()
            return raised.value

    return uvloop.run(run())


def failure_to_connect(transport_class, url, timeouts=CONTROL_TIMEOUTS):
    """Return why the transport could not reach `url`."""

    async def run():
        with pytest.raises(UnreachableError) as raised:
            async with (
                aclosing(transport_class()) as transport,
                send(transport, Endpoint(url), "GET", "", {}, None, timeouts),
            ):
                pass
        return raised.value.cause

    return uvloop.run(run())


@both_transports
def test_no_cookie_is_kept_no_redirect_followed_no_proxy_used_and_no_url_logged(transport_class, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    redirect = OK.replace(b"200 OK", b"302 Found\r\nlocation: /elsewhere\r\nset-cookie: session=first")
    heads = []
    with StandIn() as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert answers([redirect], [OK], transport_class=transport_class, heads=heads)[0] == [b"mine", b"mine"]
    assert len(heads) == 2
    assert heads[0] == heads[1]
    assert b"cookie" not in heads[1].lower()
    assert "http://" not in caplog.text


@both_transports
def test_a_compressed_body_is_expanded_only_up_to_the_limit_on_size(transport_class):
    def packed(body):
        data = gzip.compress(body)
        return b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: %d\r\n\r\n" % len(data) + data

    assert answers([packed(b"mine")], calls=1, transport_class=transport_class)[0] == [b"mine"]
    assert failure(packed(bytes(10_000_000)), transport_class=transport_class).cause == TOO_LARGE


@both_transports
@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([CLOSE], CLOSED_EARLY),
        ([OK[:-1], CLOSE], CLOSED_EARLY),
        ([b"SSH-2.0\r\n\r\n"], NOT_HTTP),
        ([b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 200_000], TOO_LARGE),
    ],
    ids=["nothing", "short", "not HTTP", "too large"],
)
def test_a_broken_reply_has_the_same_cause_on_both_transports(transport_class, pieces, cause):
    error = failure(*pieces, transport_class=transport_class)
    error_type = ReplyTooLargeError if cause == TOO_LARGE else ApiError
    assert (type(error), error.status, error.cause) == (error_type, 502, cause)


@both_transports
@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nheader: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["head", "body"])
def test_a_reply_that_trickles_is_cut_off_at_the_total_time(transport_class, start):
    started = time.monotonic()
    error = failure(start, *[b"x"] * 5000, transport_class=transport_class, timeouts=Timeouts(total_seconds=0.3))
    assert isinstance(error, TimedOutError)
    assert time.monotonic() - started < 5


@both_transports
def test_a_failure_to_connect_says_why(transport_class):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        assert failure_to_connect(transport_class, f"http://{address}") == REFUSED
        assert failure_to_connect(transport_class, f"ftp://{address}") == "its URL is not valid"
        listener.listen()
        impatient = Timeouts(total_seconds=0.2)
        assert failure_to_connect(transport_class, f"https://{address}", impatient) == "the connection timed out"
    with StandIn() as plain:
        assert "check that the port speaks" in failure_to_connect(transport_class, f"https://127.0.0.1:{plain.port}")
    with StandIn(certificate=trustme.CA().issue_cert("127.0.0.1")) as stranger:
        assert "certificate is not trusted" in failure_to_connect(transport_class, f"https://127.0.0.1:{stranger.port}")


@both_transports
def test_an_address_keeps_its_host_name_and_shares_no_connection_with_another(transport_class, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    async def call(transport, host):
        endpoint = Endpoint.at(f"https://{host}:{server.port}", "127.0.0.1")
        async with send(transport, endpoint, "POST", "/v1/chat/completions", {}, b"{}", CONTROL_TIMEOUTS) as response:
            await response.body()

    async def run():
        async with aclosing(transport_class()) as transport:
            await call(transport, "pool.example.com")
            with pytest.raises(UnreachableError):
                await call(transport, "other.example.com")

    with StandIn(certificate=authority.issue_cert("pool.example.com")) as server:
        uvloop.run(run())
    assert [request.headers["host"] for request in server.seen] == [f"pool.example.com:{server.port}"]


def test_httpx_opens_a_connection_for_each_call_unless_told_to_keep_them():
    assert answers([OK], [OK], transport_class=HttpxTransport) == ([b"mine", b"mine"], 2)


def test_unanswered_calls_keep_no_other_waiting():
    unanswered = 120  # more than httpx allows by default

    async def run():
        heads = []
        options = {"transport_class": HttpxTransport, "heads": heads, "timeouts": Timeouts(total_seconds=30)}
        async with scripted(*[[]] * unanswered, [OK], **options) as (call, _), asyncio.timeout(20):
            waiting = [asyncio.create_task(call()) for _ in range(unanswered)]
            while len(heads) < unanswered:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert await call() == b"mine"
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)

    uvloop.run(run())
