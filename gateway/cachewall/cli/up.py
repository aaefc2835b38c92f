"""`cachewall up`: the backend as a child process, and the gateway in this one."""

import asyncio
import json
import secrets
import shlex
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import uvloop

from cachewall.auth.keys import hash_key
from cachewall.cli.backend import LocalBackend, listen_near, local_backend, running, wait_until_ready
from cachewall.cli.init import ADMIN_TOKEN_NAME, CONFIG_NAME, initialize, key_file
from cachewall.cli.output import print_error, printable
from cachewall.cli.serve import open_listener
from cachewall.config.document import read_text
from cachewall.config.load import Config, load_config
from cachewall.config.policy import Policy
from cachewall.config.settings import Admin
from cachewall.config.values import Address, Secret
from cachewall.service.process import Listeners, gateway_service
from cachewall.telemetry.logs import configure_logging
from cachewall_wire.server import url_of

_DRAIN_S = 2


def run_up(folder: Path, port: int | None) -> int:
    if initialize(folder):
        print(f"Wrote a configuration, two tenants and their keys to {folder.resolve()}")
    config = load_config(folder / CONFIG_NAME)
    address = Address("127.0.0.1", config.settings.listen.port if port is None else port)
    admin = config.settings.admin or Admin(Secret(_admin_token(folder)))
    listeners = Listeners(open_listener(address, "choose another with --port"), listen_near(admin.listen.port))
    backend = local_backend(config)
    configure_logging("warning")
    print(printable(f"Loading {backend.model} (the first run downloads it) ..."), flush=True)
    return uvloop.run(_run(config, backend, listeners, admin))


async def _run(config: Config, backend: LocalBackend, listeners: Listeners, admin: Admin) -> int:
    def adjust(config: Config) -> Config:
        settings = replace(config.settings, drain_seconds=_DRAIN_S, admin=config.settings.admin or admin)
        return backend.apply(replace(config, settings=settings))

    interrupted = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the last, when the terminal closes
        asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
    async with running(backend) as process:
        stopped, died = asyncio.create_task(interrupted.wait()), asyncio.create_task(process.wait())
        ready = asyncio.create_task(wait_until_ready(backend))
        await asyncio.wait([ready, stopped, died], return_when=asyncio.FIRST_COMPLETED)
        if ready.done():
            async with (
                gateway_service(config, listeners, adjust=adjust) as service,
                service.server.serving([listeners.tenants]) as serving,
            ):
                token = "the admin token" if config.settings.admin else f"the token {admin.token.value}"
                _print_greeting(
                    config, url_of(listeners.tenants), f"{url_of(listeners.admin or listeners.tenants)}/, with {token}"
                )
                await asyncio.wait([serving, stopped, died], return_when=asyncio.FIRST_COMPLETED)
        ready.cancel()
        if interrupted.is_set():
            return 0
        print_error(f"the backend exited with status {process.returncode}")
        return 2 if process.returncode == 2 else 1


def _print_greeting(config: Config, url: str, console: str) -> None:
    print(f"\ncachewall is ready at {url}/v1. Try it in another terminal; Ctrl-C stops it.")
    print(f"The console is at {console}")
    for tenant, policy in config.policies.items():
        if model := next(filter(policy.allows, config.settings.models), None):
            body: dict[str, object] = {
                "model": model,
                "messages": [{"role": "user", "content": "What is the capital of France?"}],
            }
            body |= {"max_tokens": 40, "temperature": 0} | ({"user": "me"} if policy.cache.scope == "user" else {})
            key = _key_of(config.path.parent, policy)
            print(f"\n# as {tenant}" + ("" if key else " (set KEY to one of its keys)"))
            print(
                f'curl {url}/v1/chat/completions -H "Authorization: Bearer {key or "$KEY"}" '
                f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
            )
    print(flush=True)


def _admin_token(folder: Path) -> str:
    with suppress(ValueError):
        if token := read_text(folder / "secrets" / ADMIN_TOKEN_NAME).strip():
            return token
    return secrets.token_hex(16)


def _key_of(folder: Path, policy: Policy) -> str | None:
    with suppress(ValueError):
        key = read_text(key_file(folder, policy.tenant)).strip()
        if hash_key(key) in policy.api_keys:
            return key
    return None
