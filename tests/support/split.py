"""Prefill and decode workers: on threads of this process, or as processes."""

from contextlib import ExitStack, contextmanager

import httpx

from tests.support.deployment import UPSTREAM_KEY
from tests.support.model import serve_engine
from tests.support.servers import CACHEWALL, eventually, free_port, process, status_of


@contextmanager
def serve_split(decode_engine, *prefill_engines, folder=None):
    with ExitStack() as stack:
        prefills = [
            stack.enter_context(serve_engine(engine, folder=folder, role="prefill")) for engine in prefill_engines
        ]
        urls = tuple(one.url.removesuffix("/v1") for one in prefills)
        decode = stack.enter_context(serve_engine(decode_engine, folder=folder, role="decode", prefill=urls))
        eventually(lambda: decode.stats()["prefill_workers"] == len(prefills))
        yield decode, *prefills


class Worker:
    """`cachewall backend`, which can be started again on the same port."""

    def __init__(self, stack, folder, model, *flags):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.log = folder / f"worker-{port}.log"
        auth = {"authorization": f"Bearer {UPSTREAM_KEY}"}
        self.http = stack.enter_context(httpx.Client(base_url=self.url, headers=auth, timeout=120))
        names = ["--model", model, "--served-model-name", "served", "--api-key", UPSTREAM_KEY]
        self._command, self._stack = [*CACHEWALL, "backend", *names, "--port", port, "--device", "cpu", *flags], stack
        self.start()

    def start(self, *flags):
        self.process = self._stack.enter_context(process([*self._command, *flags], self.log))

    def wait(self):
        eventually(lambda: self.process.poll() is not None or status_of(self.url + "/readyz") == 200, timeout=120)
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stats(self):
        return self.http.get("/stats").json()

    def is_idle(self):
        stats = self.stats()
        return stats["running"] == stats["waiting"] == stats["pages"]["held"] == 0
