"""The HTTP client, against servers that write exact bytes."""

import asyncio
from contextlib import aclosing, asynccontextmanager, suppress

import pytest
import trustme
import uvloop

from cachewall.upstreams.transport import QUICK, Endpoint, Transport, UnreachableError
from cachewall_wire.errors import ApiError
from tests.support.standin import StandIn

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nmine"
STRAY = OK.replace(b"mine", b"lost")
CLOSE = None


@asynccontextmanager
async def scripted(*replies):
    """Each reply is a list of pieces. Yields a function that makes a call, and the list of connections."""
    replies, connections = iter(replies), []

    async def serve(reader, writer):
        connections.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            while await reader.readuntil(b"\r\n\r\n"):
                for piece in next(replies):
                    writer.close() if piece is CLOSE else writer.write(piece)
                    await asyncio.sleep(0.002)

    async def call(method="POST", **headers):
        async with transport.send(Endpoint(url), method, "/", headers, None, QUICK) as response:
            return await response.body(100_000)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, aclosing(Transport()) as transport:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield call, connections


def answers(*replies, method="POST", calls=2):
    """What each call gave, and how many connections they took."""

    async def run():
        results = []
        async with scripted(*replies) as (call, connections):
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


def test_a_connection_that_we_asked_to_close_is_not_used_again():
    async def run():
        async with scripted([OK, b"", CLOSE], [OK]) as (call, connections):
            return [await call(connection="close"), await call()], len(connections)

    assert uvloop.run(run()) == ([b"mine", b"mine"], 2)


def test_a_header_cannot_start_another():
    async def run():
        async with scripted([OK]) as (call, connections):
            with pytest.raises(ApiError, match="control character"):
                await call(name="x\r\nother: y")
            assert not connections

    uvloop.run(run())


@pytest.mark.parametrize(
    ("trusted", "host", "reached"),
    [(True, "pool.example.com", True), (True, "other.example.com", False), (False, "pool.example.com", False)],
)
def test_tls_checks_the_authority_and_the_name(trusted, host, reached, tmp_path, monkeypatch):
    authority = trustme.CA()
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    async def call(port):
        endpoint = Endpoint.at(f"https://{host}:{port}", "127.0.0.1")
        with suppress(UnreachableError):
            async with (
                aclosing(Transport()) as transport,
                transport.send(endpoint, "POST", "/v1/chat/completions", {}, b"{}", QUICK) as response,
            ):
                return b"choices" in await response.body()
        return False

    with StandIn(certificate=authority.issue_cert("pool.example.com")) as server:
        assert uvloop.run(call(server.port)) == reached == bool(server.seen)
