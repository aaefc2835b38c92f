"""Files on one account: their whole life through the official SDKs, and that no tenant reaches another's."""

import hashlib
import random
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path

import openai
import pytest

from cachewall.walls.ownership import Sealer, origin_of
from tests.support.batches import ANTHROPIC, FILE_PATHS, assert_nobody_else_reaches, jsonl, line, run_openai, upload
from tests.support.deployment import UPSTREAM_KEY, key_of
from tests.support.provider import ANSWER
from tests.support.servers import eventually
from tests.support.storing import Storing

pytestmark = pytest.mark.without("probes")

PDF = b"%PDF-1.7 the merger"
DAY_S = 86400


def prompt_with(file_id):
    return [{"role": "user", "content": [{"type": "file", "file": {"file_id": file_id}}]}]


@pytest.mark.parametrize("kind", ["openai", "azure"])
def test_a_files_life_with_openais_sdk(on_account, account, state, kind):
    gateway = on_account(kind, settings=state)
    mine, theirs = gateway.sdk("a"), gateway.sdk("b")
    if kind == "azure":
        mine = openai.AzureOpenAI(azure_endpoint=gateway.url, api_key=key_of("a"), api_version="2024-10-21")
    file = mine.files.create(file=("Bericht für Q3.pdf", PDF, "application/pdf"), purpose="user_data")
    ((raw_id, stored),) = account.files.items()
    assert (file.filename, file.bytes, file.purpose, stored["data"]) == (
        "Bericht für Q3.pdf",
        len(PDF),
        "user_data",
        PDF,
    )
    assert (stored["form"]["expires_after[seconds]"], file.expires_at - file.created_at) == (
        str(30 * DAY_S),
        30 * DAY_S,
    )
    assert account.calls == [("POST", "/v1/files" if kind == "openai" else "/openai/files?api-version=2024-10-21")]
    assert raw_id[5:] not in file.id

    assert_nobody_else_reaches(gateway, FILE_PATHS, file.id, raw_id)
    refusals = {gateway.chat("b", messages=prompt_with(each)).text for each in (file.id, raw_id, "file-nothing")}
    assert (len(refusals), len(account.calls), account.seen, theirs.files.list().data) == (1, 1, [], [])
    with openai.OpenAI(base_url=account.url, api_key=UPSTREAM_KEY) as without_gateway:
        assert without_gateway.files.content(raw_id).content == PDF  # the control

    assert mine.files.list().data == [file] == [mine.files.retrieve(file.id)]
    assert mine.files.content(file.id).content == PDF
    assert gateway.chat(messages=prompt_with(file.id)).json()["choices"][0]["message"]["content"] == ANSWER
    assert raw_id in account.seen[-1].raw.decode()
    assert mine.files.delete(file.id).deleted
    assert (account.files, mine.files.list().data) == ({}, [])
    with pytest.raises(openai.NotFoundError):
        mine.files.retrieve(file.id)


def test_a_files_life_with_anthropics_sdk(on_account, account):
    gateway = on_account()
    mine = gateway.anthropic("a")
    file = mine.files.upload(file=("report.pdf", PDF, "application/pdf"), expires_in_seconds=7200)
    ((raw_id, stored),) = account.files.items()
    assert (file.mime_type, file.size_bytes, stored["form"]) == (
        "application/pdf",
        len(PDF),
        {"expires_in_seconds": "7200"},
    )
    assert_nobody_else_reaches(gateway, FILE_PATHS, file.id, raw_id, ANTHROPIC)
    assert list(gateway.anthropic("b").files.list(ids=[file.id])) == []
    assert gateway.sdk("a").files.list().data == []  # That API is another account's.

    assert list(mine.files.list()) == list(mine.files.list(ids=[file.id])) == [file]
    assert mine.beta.files.retrieve_metadata(file.id).filename == "report.pdf"
    assert mine.files.download(file.id).read() == PDF
    document = {"type": "document", "source": {"type": "file", "file_id": file.id}}
    mine.beta.messages.create(model="claude", max_tokens=9, messages=[{"role": "user", "content": [document]}])
    assert raw_id in account.seen[-1].raw.decode()
    assert "on another upstream" in gateway.chat(messages=prompt_with(file.id)).text
    assert mine.files.delete(file.id).id == file.id
    assert not account.files


def test_pages_have_only_the_callers_files_in_order_even_while_they_are_deleted(on_account):
    gateway = on_account()
    for number in range(5):
        for tenant in "ab":
            gateway.sdk(tenant).files.create(
                file=(f"{tenant}{number}", b"x"), purpose="vision" if number else "user_data"
            )
            gateway.anthropic(tenant).files.upload(file=(f"{tenant}{number}", b"x"))
    names = ["a4", "a3", "a2", "a1", "a0"]
    files = gateway.sdk("a").files
    assert [file.filename for file in files.list(limit=2, order="asc")] == names[::-1]
    assert [file.filename for file in files.list(purpose="user_data")] == ["a0"]
    assert [file.filename for file in gateway.anthropic("a").files.list(limit=2)] == names
    for cursor in (gateway.sdk("b").files.list().data[0].id, "file-nothing"):
        with pytest.raises(openai.NotFoundError):
            files.list(after=cursor)
    assert gateway.http.get("/v1/files?limit=-1", headers=gateway.auth("a")).status_code == 400
    assert [file.filename for file in files.list(limit=2) if files.delete(file.id).deleted] == names


def test_a_reply_names_a_file_by_the_tenants_id_and_a_tools_own_file_can_be_fetched(on_account, account):
    gateway = on_account(tenants={"a": {"timing": "off"}, "b": {}})
    file = gateway.anthropic("a").files.upload(file=("report.pdf", PDF))
    (raw_id,) = account.files
    made = account.add_file(b"a,b", filename="made.csv", downloadable=True)
    blocks = [{"type": "container_upload", "file_id": each} for each in (raw_id, made["id"])]
    account.replies({"content": blocks})
    turn = {"role": "user", "content": [{"type": "container_upload", "file_id": file.id}]}
    reply = gateway.post("/v1/messages", json={"model": "claude", "max_tokens": 9, "messages": [turn]}).json()
    same, new = (block["file_id"] for block in reply["content"])
    assert same == file.id
    assert_nobody_else_reaches(gateway, FILE_PATHS, new, made["id"], ANTHROPIC)
    assert gateway.anthropic("a").files.retrieve_metadata(new).filename == "made.csv"
    assert gateway.anthropic("a").files.download(new).read() == b"a,b"


def test_no_model_can_read_a_batchs_files_and_no_tenant_its_marker(on_account, account):
    gateway = on_account()
    batch, _ = run_openai(gateway, account, line("one"))
    for file_id in (batch.input_file_id, batch.output_file_id):
        assert gateway.chat(messages=prompt_with(file_id)).status_code == 403
    assert gateway.http.get(f"/v1/files/{batch.input_file_id}/content", headers=gateway.auth("a")).status_code == 403
    assert not account.seen

    unwalled = upload(gateway, jsonl(line("one")), purpose="user_data").json()
    for file_id in (unwalled["id"], batch.output_file_id):
        body = {"input_file_id": file_id, "endpoint": batch.endpoint, "completion_window": "24h"}
        assert gateway.post("/v1/batches", json=body).status_code == 400


def test_an_id_that_a_tenants_own_server_got_sealed_opens_nothing_on_the_shared_account(on_account, account):
    gateway = on_account()
    theirs = account.add_file(b"secret")
    snapshot = gateway.gateway.snapshot
    replica = next(iter(gateway.gateway.replica_pool))
    own_account = snapshot.shared_routes[0].account[::-1]
    sealed = Sealer(snapshot.keyring, "a").seal(theirs["id"], origin_of(own_account, replica.name), "chat", 0)
    assert gateway.http.get(f"/v1/files/{sealed}/content", headers=gateway.auth("a")).status_code == 503
    assert not account.calls


def test_limits_on_storage_are_each_tenants_own(on_account, account):
    tenants = {"a": {"storage": {"files": 2, "bytes": 10, "days": 1}}, "b": {"storage": {"days": "unlimited"}}}
    gateway = on_account(tenants=tenants | {"c": {"storage": {"files": 0}}})

    def status(data, tenant="a", **fields):
        return upload(gateway, data, tenant, "vision", **fields).status_code

    assert [status(b"123456"), status(b"123456"), status(b"1"), status(b"1"), status(b"1", "c")] == [
        200,
        429,
        200,
        429,
        403,
    ]
    assert status(b"123456" * 9, "b") == 200
    assert [file["form"].get("expires_after[seconds]") for file in account.files.values()] == ["86400", "86400", None]
    gateway.sdk("a").files.delete(gateway.sdk("a").files.list().data[0].id)
    assert status(b"1", **{"expires_after[seconds]": 2 * DAY_S}) == 400
    assert status(b"1", **{"expires_after[seconds]": 3600}) == 200


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"files": {"file": ("x", b"x")}, "data": {"purpose": "fine-tune"}}, 400, "`purpose` must be"),
        ({"files": {"file": ("x", b"x")}, "data": {"purpose": "assistants"}}, 400, "`purpose` must be"),
        ({"files": {"file": ("x", b"x")}, "data": {"purpose": "vision", "model": "claude"}}, 400, "not on OpenAI"),
        ({"files": {"other": ("x", b"x")}, "data": {"purpose": "vision"}}, 400, "`file` is required"),
        ({"files": [("file", ("x", b"x")), ("file", ("y", b"y"))]}, 400, "more than one"),
        ({"files": {"other": ("x", b"x" * 70_000)}}, 413, "fields are too large"),
        ({"json": {"purpose": "vision"}}, 400, "takes a form"),
        (
            {"content": b"--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            400,
            "not a whole form",
        ),
        ({"content": b"zz", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, "not a whole form"),
    ],
)
def test_a_bad_upload_is_refused_before_anything_is_sent(on_account, account, options, status, words):
    reply = on_account().post("/v1/files", **options)
    assert (reply.status_code, words in reply.text, account.calls) == (status, True, [])


def test_an_upstreams_error_shows_nothing_of_the_account(on_account, account):
    gateway = on_account()
    file = upload(gateway, PDF, purpose="user_data").json()
    (raw_id,) = account.files
    account.failing["/content"] = 400, {"error": {"message": f"Not allowed to download {raw_id}"}}
    account.failing["/files"] = 400, {"error": {"message": "Organization org-a1b2c3d4e5 has 9 of 10 GB in use"}}
    download = gateway.http.get(f"/v1/files/{file['id']}/content", headers=gateway.auth("a"))
    assert download.json()["error"]["message"] == "Not allowed to download [hidden]"
    assert "GB" not in upload(gateway, PDF, purpose="user_data").text


def test_while_the_store_is_down_nothing_is_uploaded(on_account, account, redis):
    gateway = on_account(settings={"state": redis.url})
    redis.kill()
    reply = upload(gateway, PDF, purpose="user_data")
    assert (reply.status_code, account.files) == (503, {})


def test_a_large_file_passes_both_ways_in_little_memory_and_leaves_no_plain_text(
    on_account, account, tmp_path, monkeypatch
):
    """The stand-in shares this process, so only what the gateway's own code allocates is counted."""
    gateway = on_account(settings={"scratch": {"folder": str(tmp_path), "total_bytes": 100 * 2**20}})
    data = PDF + random.Random(1).randbytes(40 * 2**20)
    (tmp_path / "large").write_bytes(data)
    sharing = gateway.gateway.sharing
    on_disk, peaks = [], []

    def read_scratch_files():
        return [path.read_bytes() for path in Path("/proc/self/fd").iterdir() if _is_scratch(path, tmp_path)]

    async def look_then_upload(request, real=account._upload):
        on_disk.extend(read_scratch_files())
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/cachewall*/*")])
        peaks.append(sum(each.size for each in own.statistics("filename")))
        tracemalloc.stop()
        return await real(request)

    monkeypatch.setattr(account, "_upload", look_then_upload)
    tracemalloc.start()
    try:
        with (tmp_path / "large").open("rb") as source:
            file = gateway.sdk("a").files.create(file=source, purpose="user_data")
    finally:
        tracemalloc.stop()
    assert peaks[0] < 4 * 2**20
    assert [(len(each), PDF in each) for each in on_disk] == [(len(data), False)]
    assert hashlib.sha256(gateway.sdk("a").files.content(file.id).content).digest() == hashlib.sha256(data).digest()
    assert upload(gateway, data + data[: 11 * 2**20], purpose="user_data").status_code == 413
    assert eventually(lambda: not sharing.scratch._total_bytes)


def _is_scratch(descriptor, folder):
    with suppress(OSError):
        target = str(descriptor.readlink())
        return target.startswith(str(folder)) and target.endswith("(deleted)")


def test_the_status_says_what_reaches_files_and_batches(on_account):
    walls = on_account().status()["walls"]
    assert "neither redacted nor counted" in walls["ownership"]["detail"]
    assert (walls["batches"]["state"], "no hold applies" in walls["batches"]["detail"]) == ("unproven", True)


def test_a_file_is_pending_for_as_long_as_the_provider_says(on_account, account):
    account.add_file = partial(account.add_file, status="pending")
    files = on_account().sdk("a").files
    file = files.create(file=("a.pdf", PDF), purpose="user_data")
    assert (file.status, files.retrieve(file.id).status) == ("pending", "pending")
    next(iter(account.files.values()))["status"] = "processed"
    assert files.wait_for_processing(file.id).status == "processed"


def test_files_on_an_upstream_that_has_gone_take_no_room(on_account, account, cleanup):
    gateway = on_account(tenants={"a": {"storage": {"files": 1}}})
    assert [upload(gateway, PDF, purpose="user_data").status_code for _ in range(2)] == [200, 429]
    gateway.deployment.settings["upstreams"]["pool"]["urls"] = cleanup.enter_context(Storing()).url
    gateway.deployment.write_settings()
    assert eventually(lambda: upload(gateway, PDF, purpose="user_data").status_code == 200)
