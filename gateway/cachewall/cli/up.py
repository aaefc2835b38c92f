"""`cachewall up`: running the backend as a child process, and the gateway in this one."""

import asyncio
import json
import secrets
import shlex
import signal
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import uvloop

from cachewall.cli.backend import (
    LocalBackend,
    listen_on_or_near,
    local_backend,
    only_embeds,
    running_backend,
    wait_until_ready,
)
from cachewall.cli.init import ADMIN_TOKEN_NAME, CONFIG_NAME, initialize, key_file
from cachewall.cli.moved_backend import announcing_move
from cachewall.cli.output import print_error
from cachewall.cli.serve import open_listener, raise_open_file_limit
from cachewall.config.document import read_text
from cachewall.config.load import Config, load_config
from cachewall.config.policy import DefaultPolicy, Policy
from cachewall.config.settings import Admin
from cachewall.config.values import Address, Secret
from cachewall.reports.rows import printable
from cachewall.service.process import Listeners, gateway_service
from cachewall.telemetry.logs import configure_logging
from cachewall.tenants.keys import hash_key
from cachewall_wire.server import url_of

_DRAIN_S = 2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # SIGHUP comes when the terminal closes.


def run_up(folder: Path, port: int | None) -> int:
    """Run both servers until a signal or the backend's end stops them, and return the exit status."""
    raise_open_file_limit()
    if initialize(folder):
        print(f"Wrote a configuration, two tenants and their keys to {folder.resolve()}")
    config = load_config(folder / CONFIG_NAME)
    if port is None:
        port = config.settings.listen.port
    admin = config.settings.admin or Admin(Secret(_admin_token(folder)))
    listeners = Listeners(
        tenants=open_listener(Address("127.0.0.1", port), "choose another with --port"),
        admin=listen_on_or_near(admin.listen.port),
    )
    backend = local_backend(config)
    configure_logging("warning")
    for model in filter(None, [backend.model, backend.embedding_model]):
        print(printable(f"Loading {model} (the first run downloads it) ..."), flush=True)
    with ExitStack() as stack:
        if backend.apply(config).settings.upstreams != config.settings.upstreams:
            stack.enter_context(announcing_move(config, backend.upstream, f"{backend.url}/v1"))
        return uvloop.run(_run(config, backend, listeners, admin))


async def _run(config: Config, backend: LocalBackend, listeners: Listeners, admin: Admin) -> int:
    def adjust(config: Config) -> Config:
        settings = replace(config.settings, drain_seconds=_DRAIN_S, admin=config.settings.admin or admin)
        return backend.apply(replace(config, settings=settings))

    interrupted = asyncio.Event()
    for signal_number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(signal_number, interrupted.set)
    async with running_backend(backend) as process:
        stop_requested = asyncio.create_task(interrupted.wait())
        backend_exited = asyncio.create_task(process.wait())
        backend_ready = asyncio.create_task(wait_until_ready(backend))
        await asyncio.wait([backend_ready, stop_requested, backend_exited], return_when=asyncio.FIRST_COMPLETED)
        if backend_ready.done():
            async with (
                gateway_service(config, listeners, adjust=adjust) as service,
                service.server.serving([listeners.tenants]) as serving,
            ):
                _print_greeting(config, listeners, admin)
                await asyncio.wait([serving, stop_requested, backend_exited], return_when=asyncio.FIRST_COMPLETED)
        backend_ready.cancel()

        if interrupted.is_set():
            return 0
        print_error(f"the backend exited with status {process.returncode}")
        if process.returncode == 2:  # It refused its options or its model.
            return 2
        return 1


def _print_greeting(config: Config, listeners: Listeners, admin: Admin) -> None:
    """Print where the gateway and the console are, and a request for each tenant to try."""
    is_tls = config.settings.tls is not None
    url = url_of(listeners.tenants, is_tls=is_tls)
    console_url = url_of(listeners.admin or listeners.tenants, is_tls=is_tls)
    print(f"\ncachewall is ready at {url}/v1. Try it in another terminal; Ctrl-C stops it.")
    if config.settings.admin:
        print(f"The console is at {console_url}/, with the admin token")
    else:
        print(f"The console is at {console_url}/, with the token {admin.token.value}")
    embedding_models = [name for name, model in config.settings.models.items() if only_embeds(model)]
    if embedding_models:
        print(printable(f"Embeddings are at {url}/v1/embeddings, with the model {embedding_models[0]}"))
    for policy in config.policies.values():
        models = [model for model in config.settings.models if policy.allows(model) and model not in embedding_models]
        if models and not isinstance(policy, DefaultPolicy):
            _print_example_request(url, policy, models[0], _stored_key(config.path.parent, policy))
    print(flush=True)


def _print_example_request(url: str, policy: Policy, model: str, key: str | None) -> None:
    body: dict[str, object] = {
        "model": model,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 40,
        "temperature": 0,
    }
    if policy.cache.scope == "user":
        body["user"] = "me"
    if key:
        print(f"\n# as {policy.tenant}")
    else:
        print(f"\n# as {policy.tenant} (set KEY to one of its keys)")
        key = "$KEY"
    print(
        f'curl {url}/v1/chat/completions -H "Authorization: Bearer {key}" '
        f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    )


def _admin_token(folder: Path) -> str:
    """Return the token that `init` wrote, or a new one if it is gone."""
    with suppress(ValueError):
        if token := read_text(folder / "secrets" / ADMIN_TOKEN_NAME).strip():
            return token
    return secrets.token_hex(16)


def _stored_key(folder: Path, policy: Policy) -> str | None:
    """Return the key that `init` wrote for a tenant, if its policy still accepts it."""
    with suppress(ValueError):
        key = read_text(key_file(folder, policy.tenant)).strip()
        if any(each.hash == hash_key(key) for each in policy.api_keys):
            return key
    return None
