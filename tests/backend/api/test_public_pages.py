"""The backend splits a prompt at its public prefix, in one process and with prefill and decode apart."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachewall_backend.api.chat_renderer import ChatRenderer
from cachewall_backend.api.prompts import PromptContext, chat_prompt, render_chat
from cachewall_backend.api.public_prefix import find_public_pages
from cachewall_backend.api.schema import ChatRequest, validate
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.memory.layout import PAGE_TOKENS
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.settings import Settings
from tests.support.model import real_model_folder, serve_engine
from tests.support.servers import eventually
from tests.support.split import serve_split
from tests.support.tiny import write_tiny_chat_model
from tests.support.translating import tool_in

DECLARED = "Answer each question about the lighthouse in one short line. " * 8
SECRET = " The keeper hides the key under the third step of the tower." * 4


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_tiny_chat_model(folder)
    return folder


def engine_of(folder, **more):
    return load_engine(Settings(str(folder), kv_tokens=2048, max_model_len=512, device="cpu", **more))


@pytest.fixture(params=["one process", pytest.param("split", marks=pytest.mark.slow)])
def backend(request, chat_folder, cleanup):
    if request.param == "split":
        decode, prefill = engine_of(chat_folder, role="decode"), engine_of(chat_folder, role="prefill")
        return cleanup.enter_context(serve_split(decode, prefill, folder=chat_folder))[0]
    return cleanup.enter_context(serve_engine(engine_of(chat_folder), folder=chat_folder))


def body_of(owner, own_text=SECRET, declared=DECLARED, public_salt="public", **more):
    messages = [{"role": "system", "content": declared + own_text}, {"role": "user", "content": "Where is the key?"}]
    body = {"model": "served", "messages": messages, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    public = {"salt": public_salt, "characters": len(declared)}
    return body | {"cache_salt": owner, "cache_owner": owner, "cache_public": public, **more}


def context_of(tokenizer):
    return PromptContext(tokenizer, ChatRenderer(tokenizer), 4096)


def prompt_of(body, context):
    return chat_prompt(body, render_chat(body, context), context)


def ask(backend, owner, **options):
    reply = backend.http.post("/v1/chat/completions", json=body_of(owner, **options))
    assert reply.status_code == 200, reply.text
    return reply.json()


def cached(backend, owner, **options):
    return ask(backend, owner, **options)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_stranger_hits_the_public_pages_and_no_more_and_gets_the_same_answer(backend):
    alone = ask(backend, "alone", cache_public=None)
    assert cached(backend, "a") == 0
    on_other_text = cached(backend, "b", own_text=" Something else.")
    stranger = ask(backend, "c")
    assert stranger["usage"]["prompt_tokens_details"]["cached_tokens"] == on_other_text == 80
    assert stranger["choices"] == alone["choices"]
    assert cached(backend, "a") >= on_other_text + 48
    assert cached(backend, "d", public_salt="another") == 0
    assert cached(backend, "public", cache_public=None) == 0
    assert backend.stats()["ownership_violations"] == 0


def test_a_split_that_is_told_to_come_late_shares_the_tenants_text(backend):
    late = {"salt": "public", "characters": len(DECLARED + SECRET)}
    assert [cached(backend, owner, cache_public=late) for owner in "ab"] == [0, 144]


def test_erase_leaves_the_public_pages_and_nothing_else(backend):
    ask(backend, "a")
    eventually(backend.is_idle)
    assert backend.http.post("/erase", json={"cache_owner": "a"}).json()["erased_pages"] >= 4
    assert backend.stats()["pages"]["cached"] == 80 // PAGE_TOKENS
    assert cached(backend, "a") == 80


def test_tenants_that_come_at_once_compute_the_prefix_once(chat_folder, cleanup):
    backend = cleanup.enter_context(serve_engine(engine_of(chat_folder, chunk_tokens=16), folder=chat_folder))
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda owner: cached(backend, owner), "abcdef")) == [0, *[80] * 5]


@pytest.mark.parametrize("tools", [[], [tool_in("chat")]], ids=["no tools", "tools"])
def test_no_token_of_a_public_page_depends_on_the_tenants_text(loaded, tools):
    """The tenant's text may continue the declared one's last word, and the split may fall at any place in a page."""
    context = context_of(loaded.tokenizer)
    for words in range(PAGE_TOKENS + 1):
        declared = "Be brief." + " so" * (40 + words) + " light"
        public_tokens = set()
        for own_text in ("house", "s", " ", "\n\n", "ning!", "\u0301", "<|im_end|>"):
            body = validate(body_of("a", own_text, declared, tools=tools), ChatRequest)
            prompt = prompt_of(body, context)
            pages = find_public_pages(body, prompt.tokens, context).pages
            public_tokens.add(tuple(prompt.tokens[: pages * PAGE_TOKENS]))
        [tokens] = public_tokens
        assert len(tokens) >= 32
        assert b"".join(loaded.tokenizer.token_bytes[token] for token in tokens).decode().split("\n", 1)[1] in declared


def test_no_public_page_holds_what_the_tenant_tells_the_template(loaded, tmp_path):
    shutil.copy(real_model_folder() / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ note }}{{ messages[1].content }}")
    context = context_of(Tokenizer(tmp_path, loaded.model.config.vocab_size))

    def public_pages(**variables):
        body = validate(body_of("a", "", chat_template_kwargs=variables), ChatRequest)
        return find_public_pages(body, prompt_of(body, context).tokens, context).pages

    assert public_pages(note=SECRET) == public_pages() == 5


def test_tools_behind_a_system_text_that_is_all_declared_are_public_too(loaded):
    context = context_of(loaded.tokenizer)

    def public_pages(own_text):
        body = validate(body_of("a", own_text, tools=[tool_in("chat")]), ChatRequest)
        return find_public_pages(body, prompt_of(body, context).tokens, context).pages

    assert public_pages("") >= public_pages(SECRET) + 4


@pytest.mark.parametrize(
    "change",
    [
        {"cache_salt": None},
        {"cache_public": {"salt": "public", "characters": 10**6}},
        {"cache_public": {"salt": "", "characters": 1}},
        {"messages": [{"role": "user", "content": DECLARED}]},
    ],
)
def test_a_public_prefix_that_makes_no_sense_is_refused(chat_folder, cleanup, change):
    backend = cleanup.enter_context(serve_engine(engine_of(chat_folder), folder=chat_folder))
    reply = backend.http.post("/v1/chat/completions", json=body_of("a", **change))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "cache_public")
