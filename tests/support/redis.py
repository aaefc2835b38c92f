"""A real redis-server that a test can stop, kill and start again."""

import signal
import socket
from contextlib import ExitStack

import redis

from tests.support.servers import eventually, free_port, process, program


class RedisServer:
    def __init__(self, folder, *options, port_option="--port", config=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._folder = folder
        self._program = program("redis-server", "apt install redis-server, or brew install redis")
        self._options = [
            "--port",
            0,
            port_option,
            self.port,
            "--bind",
            "127.0.0.1",
            "--dir",
            folder,
            "--save",
            "",
            *options,
        ]
        if config is not None:  # A sentinel needs a file, which it rewrites.
            (folder / "redis.conf").write_text(config)
            self._options.insert(0, folder / "redis.conf")
        self._running = ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = self._running.enter_context(process([self._program, *self._options], self._folder / "redis.log"))
        eventually(self._accepts)

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self._running.close()

    def call(self, *command):
        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*command)

    def _accepts(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
