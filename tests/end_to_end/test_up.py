"""`cachewall up`, from a wheel and outside the checkout."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import zipfile

import anthropic
import openai
import psutil
import pytest

from tests.support.manual import ROOT, examples
from tests.support.servers import CACHEWALL, eventually, process
from tests.support.translating import tool_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def is_gone(child):
    return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def check_the_other_dialects(address, key):
    """The backend speaks only chat, so these are translated. They have the settings that coding agents send."""
    question = {"model": "chat", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    with anthropic.Anthropic(base_url=f"http://{address}", api_key=key, max_retries=0, timeout=120) as client:
        asked = question | {"max_tokens": 128_000, "thinking": {"type": "adaptive"}, "extra_body": {"temperature": 0}}
        whole = client.messages.create(**asked)
        assert "Paris" in whole.content[0].text
        assert client.messages.count_tokens(**question).input_tokens > 10
        with client.messages.stream(**asked | {"max_tokens": 2}, tools=[tool_in("messages")]) as stream:
            assert stream.get_final_message().usage.input_tokens > whole.usage.input_tokens

    question = {"model": "chat", "input": question["messages"]}
    with openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0, timeout=120) as client:
        asked = question | {"max_output_tokens": 32_000, "reasoning": {"effort": "low"}, "temperature": 0}
        with client.responses.stream(**asked) as stream:
            assert "Paris" in stream.get_final_response().output_text
        assert client.responses.input_tokens.count(**question).input_tokens > 10
        tools = {"tools": [tool_in("responses")], "parallel_tool_calls": True, "max_output_tokens": 2}
        assert client.responses.create(**asked | tools).usage.input_tokens > whole.usage.input_tokens


def check_reasoning_calls_and_schemas(address, key):
    """The model does not reason by itself, so the client opens the block for it, and a budget closes it."""
    city = {"type": "object", "properties": {"city": {"const": "Lima"}}, "required": ["city"]}
    city["additionalProperties"] = False
    question = {
        "model": "chat",
        "messages": [{"role": "user", "content": "Lima?"}, {"role": "assistant", "content": "<think>", "prefix": True}],
        "temperature": 0,
        "extra_body": {"thinking_token_budget": 3, "min_tokens": 4},
    }
    with openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0, timeout=120) as client:
        as_city = {"type": "json_schema", "json_schema": {"name": "city", "schema": city}}
        message = client.chat.completions.create(**question, response_format=as_city).choices[0].message
        assert message.reasoning_content and json.loads(message.content) == {"city": "Lima"}

        tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
        forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        with client.chat.completions.stream(**question, **forced) as stream:
            message = stream.get_final_completion().choices[0].message
        [call] = message.tool_calls
        assert message.reasoning_content and not message.content
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Lima"})


def check_embeddings(address, key):
    with openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0, timeout=120) as client:
        texts = ["What is the capital of France?", "Paris is the French capital.", "Cats purr."]
        question, answer, other = (item.embedding for item in client.embeddings.create(model="embed", input=texts).data)
        assert len(question) == 384
        assert math.dist(question, answer) < math.dist(question, other)
        assert client.embeddings.create(model="embed", input="cat " * 254).usage.prompt_tokens == 256
        with pytest.raises(openai.BadRequestError, match="maximum context length is 256"):
            client.embeddings.create(model="embed", input="cat " * 255)


def test_a_plain_install_has_no_torch(wheel):
    metadata = next(wheel.glob("*.dist-info/METADATA")).read_text().splitlines()
    [torch] = [line for line in metadata if line.startswith("Requires-Dist: torch")]
    assert torch.replace("'", '"') == 'Requires-Dist: torch<2.14,>=2.11; extra == "backend"'


@pytest.fixture(params=["with the tested versions", "with the newest versions"])
def command_and_env(request):
    """The `cachewall` command from a wheel, and the environment to run it in."""
    if request.param == "with the tested versions":
        return CACHEWALL, os.environ | {"PYTHONPATH": str(request.getfixturevalue("wheel"))}
    if not (installed := os.environ.get("CACHEWALL_INSTALLED")):
        pytest.skip("needs an installed wheel: run `.ci/install-wheel FOLDER`, and set CACHEWALL_INSTALLED=FOLDER")
    return [f"{installed}/bin/cachewall"], os.environ


def test_the_printed_lines_work_as_pasted_and_ctrl_c_leaves_nothing(command_and_env, tmp_path):
    (command, env), log = command_and_env, tmp_path / "log"
    with process(
        [*command, "up", "--dir", "local", "--port", 0], log, cwd=tmp_path, env=env, start_new_session=True
    ) as up:
        eventually(lambda: log.read_text().count("\ncurl ") == 2 or up.poll() is not None, timeout=240)
        lines = [line for line in log.read_text().splitlines() if line.startswith("curl ")]
        assert len(lines) == 2, log.read_text()
        for line in lines:
            reply = json.loads(subprocess.check_output(line, shell=True, timeout=120))
            assert "Paris" in reply["choices"][0]["message"]["content"]
        address = re.search(r"127\.0\.0\.1:\d+", lines[0])[0]
        program = examples("README.md", "python")[0].replace("127.0.0.1:8080", address)
        assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, timeout=120).strip()
        key = (tmp_path / "local/secrets/acme.key").read_text().strip()
        check_the_other_dialects(address, key)
        check_reasoning_calls_and_schemas(address, key)
        check_embeddings(address, key)
        children = psutil.Process(up.pid).children(recursive=True)
        os.killpg(up.pid, signal.SIGINT)
        assert up.wait(60) == 0
    assert children and all(map(is_gone, children))
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_backend_does_not_outlive_a_parent_stopped_while_it_loads(tmp_path, how):
    with process([*CACHEWALL, "up", "--port", 0], tmp_path / "log", cwd=tmp_path) as up:
        [child] = eventually(psutil.Process(up.pid).children)
        up.send_signal(how)
        assert eventually(lambda: is_gone(child), timeout=90)
