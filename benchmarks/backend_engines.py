"""The engines that generate text in `backend_speed`: servers, and the `transformers` library."""

import json
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from http.client import HTTPConnection
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.servers import eventually, free_port, process, status_of

VLLM_ARGS = ["-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--dtype", "float32"]
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    # By default vLLM sets a core aside, which would halve its speed on a machine with two.
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, range(torch.get_num_threads()))),
}


class ServerEngine:
    """An inference server in a process of its own. It is paused except during its turn, since an idle one may spin."""

    def __init__(self, stack: ExitStack, model: str, command: list, health_path: str, env: dict[str, str]) -> None:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        command = [*command, "--model", model, "--port", port]

        started = time.perf_counter()
        child = stack.enter_context(process(command, log, env=os.environ | env, start_new_session=True))
        eventually(lambda: child.poll() is not None or status_of(url + health_path) == 200, timeout=900)
        if child.poll() is not None:
            sys.exit(log.read_text()[-3000:])
        self.ready_s = time.perf_counter() - started

        self.pid = child.pid
        self._model = model
        self._port = port
        stack.callback(os.killpg, self.pid, signal.SIGCONT)  # A paused process cannot handle SIGTERM.
        os.killpg(self.pid, signal.SIGSTOP)

    @contextmanager
    def turn(self):
        """Let the server run until the block ends."""
        os.killpg(self.pid, signal.SIGCONT)
        time.sleep(0.2)
        yield
        os.killpg(self.pid, signal.SIGSTOP)

    def generate(self, prompts: list[list[int]], output_tokens: int) -> list[str]:
        """Stream all the prompts at once, and return the text of each reply."""
        with ThreadPoolExecutor(len(prompts)) as callers:
            return list(callers.map(lambda prompt: self._stream(prompt, output_tokens), prompts))

    def _stream(self, prompt: list[int], output_tokens: int) -> str:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "cache_salt": "one",
        }
        # This client shares the cores, so it does as little as it can until the reply has ended.
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=900)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
            reply = connection.getresponse()
            lines = reply.read().decode().split("\n")
        if reply.status != 200:
            sys.exit(f"status {reply.status}: {lines}")
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
        return "".join(event["choices"][0]["text"] for event in events)


class TransformersEngine:
    """The `transformers` library, in this process."""

    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def turn(self):
        """Do nothing, since the library runs only while it is called."""
        return nullcontext()

    def generate(self, prompts: list[list[int]], output_tokens: int) -> list[str]:
        """Run all the prompts as one batch, and return the text of each reply."""
        ids = torch.tensor(prompts)
        mask = torch.ones_like(ids)
        sequences = self.model.generate(ids, attention_mask=mask, max_new_tokens=output_tokens, do_sample=False)
        return self.tokenizer.batch_decode(sequences[:, ids.shape[1] :], skip_special_tokens=True)
