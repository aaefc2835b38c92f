"""`cachewall backend` with an embedding model alone. `test_up.py` has one beside a chat model, behind the gateway."""

import math
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from tests.support.servers import CACHEWALL, eventually, free_port, process, status_of

KEY = "a-key"
LONG = "cat " * 254


@pytest.fixture(scope="module")
def http(minilm, tmp_path_factory):
    log, port = tmp_path_factory.mktemp("embeddings") / "log", free_port()
    options = ["--served-model-name", "served", "--api-key", KEY, "--max-running", 1, "--max-queue", 1]
    url = f"http://127.0.0.1:{port}"
    with process([*CACHEWALL, "backend", "--model", minilm, "--port", port, *options], log) as backend:
        eventually(lambda: status_of(f"{url}/readyz") == 200 or backend.poll() is not None, timeout=240)
        with httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}, timeout=120) as client:
            yield client
    assert backend.returncode == 0
    assert "wiped the embedding model's weights" in log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def sdk(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def vectors(sdk, inputs, **options):
    return [item.embedding for item in sdk.embeddings.create(model="served", input=inputs, **options).data]


def post(http, **fields):
    return http.post("/v1/embeddings", json={"model": "served", "input": "Hello"} | fields)


def stats(http):
    return http.get("/stats").json()["embeddings"]


@contextmanager
def long_request(http, owner):
    """A request that would take many seconds. Its client leaves when the block ends."""
    request = http.build_request("POST", "/", json={"model": "served", "input": [LONG] * 1000, "cache_owner": owner})
    head = f"POST /v1/embeddings HTTP/1.1\r\nhost: backend\r\nauthorization: Bearer {KEY}\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(f"{head}content-length: {len(request.content)}\r\n\r\n".encode() + request.content)
        yield


def test_every_form_of_input_and_both_encodings_give_the_same_bits(sdk, http):
    [alone] = vectors(sdk, "Hello world")
    tokens = http.post("/tokenize", json={"prompt": "Hello world"}).json()["tokens"]
    assert vectors(sdk, tokens) == [alone]
    assert vectors(sdk, [[5], tokens])[1] == alone
    assert vectors(sdk, [LONG, "Hello world", "a"], encoding_format="float")[1] == alone
    assert vectors(sdk, "Hello world", user="me", extra_body={"cache_salt": "s", "cache_owner": "o"}) == [alone]


def test_the_reply_has_indexes_and_usage(sdk):
    reply = sdk.embeddings.create(model="served", input=["a", "a b"])
    assert [item.index for item in reply.data] == [0, 1]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("served", 7, 7)


def test_fewer_dimensions_are_the_first_ones_normalized(sdk):
    [whole], [short] = vectors(sdk, "Hello"), vectors(sdk, "Hello", dimensions=16)
    assert short == pytest.approx([value / math.hypot(*whole[:16]) for value in whole[:16]], abs=1e-6)
    assert vectors(sdk, "Hello", dimensions=384) == [whole]


def test_the_longest_input_is_served_and_one_token_more_is_refused(http):
    assert post(http, input=LONG).json()["usage"]["prompt_tokens"] == 256
    error = post(http, input=["a", LONG + "cat"]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "256 tokens. However, input 1 has 257" in error["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": ""}, "empty"),
        ({"input": []}, "non-empty"),
        ({"input": ["a", 1]}, "must be a text"),
        ({"input": [[30522]]}, "between 0 and 30521"),
        ({"input": [-1]}, "between 0 and 30521"),
        ({"input": ["a"] * 2049}, "2048 inputs"),
        ({"input": [[5] * 256] * 1172}, "300000 tokens"),
        ({"dimensions": 385}, "at most 384"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "int8"),
        ({"prompt_name": "query"}, "no prompt"),
        ({"truncate": True}, "truncate"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_cause(http, fields, named):
    reply = post(http, **fields)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


def test_the_other_routes(sdk, http):
    assert [(model.id, model.max_model_len) for model in sdk.models.list()] == [("served", 256)]
    assert "cachewall_backend_embedding_inputs_total" in http.get("/metrics").text
    assert post(http, model="other").status_code == http.get("/nothing").status_code == 404
    assert http.post("/v1/embeddings", headers={"authorization": "Bearer wrong"}).status_code == 401
    with pytest.raises(openai.BadRequestError, match="is an embedding model"):
        sdk.chat.completions.create(model="served", messages=[{"role": "user", "content": "Hello"}])


def test_an_owner_is_served_beside_a_busy_one_whose_work_stops_when_it_leaves(sdk, http):
    alone = vectors(sdk, "Hello")
    inputs_before = stats(http)["inputs"]
    with long_request(http, "busy"), long_request(http, "busy"):
        eventually(lambda: stats(http)["waiting"])
        assert post(http, cache_owner="busy").status_code == 503
        assert vectors(sdk, "Hello", extra_body={"cache_owner": "quiet"}) == alone
    eventually(lambda: stats(http)["request_bytes"] == 0)
    assert stats(http)["inputs"] - inputs_before < 1000


def test_erasing_an_owner_ends_its_requests(http):
    inputs_before = stats(http)["inputs"]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, http, input=[LONG] * 1000, cache_owner="leaving")
        eventually(lambda: stats(http)["inputs"] > inputs_before)
        assert http.post("/erase", json={"cache_owner": "leaving"}).json() == {"erased_pages": 0}
        assert "erased" in reply.result().json()["error"]["message"]


@pytest.mark.parametrize(("is_bundled", "level"), [(True, "apart"), (False, "held")])
def test_the_gateway_trusts_only_a_replica_that_says_it_has_no_cache(http, upstream, write, cleanup, is_bundled, level):
    models = {"embed": {"upstream": "pool", "name": "served", "dialects": ["embeddings"]}}
    url = str(http.base_url.join("/v1")) if is_bundled else upstream.url
    deployment = write(url, kind="cachewall", settings={"models": models}, without=["probes"])
    (deployment.folder / "upstream.key").write_text(KEY)
    gateway = cleanup.enter_context(deployment.running())
    eventually(lambda: gateway.gateway.probe_results.capacities)
    eventually(lambda: gateway.status(model="embed")["level"] == level)
