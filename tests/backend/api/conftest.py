import pytest

from tests.backend.api.scripted import LLAMA, MISTRAL, QWEN, Scripted, serve_folder, write_model

QWEN_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def serve(tmp_path_factory, template, special_tags=()):
    folder = tmp_path_factory.mktemp("scripted")
    write_model(folder, template, special_tags)
    with serve_folder(folder) as backend:
        yield Scripted(backend)


@pytest.fixture(scope="package")
def spelling_qwen(tmp_path_factory):
    yield from serve(tmp_path_factory, QWEN)


@pytest.fixture(scope="package")
def qwen(tmp_path_factory):
    yield from serve(tmp_path_factory, QWEN, QWEN_TAGS)


@pytest.fixture(params=["spelling_qwen", "qwen"], ids=["text", "tokens"])
def model(request):
    """A model that reasons. Its tags are plain text, or special tokens."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def mistral(tmp_path_factory):
    yield from serve(tmp_path_factory, MISTRAL, ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"))


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    yield from serve(tmp_path_factory, LLAMA, ("<|python_tag|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"))
