"""The `cachewall backend` command."""

import logging
import os
import re
from importlib.util import find_spec
from typing import Annotated, Literal, NoReturn

import typer
import uvloop

from cachewall_backend.settings import Settings
from cachewall_wire.server import ListenError, listen

_EXTRA_MODULES = ("torch", "safetensors", "tokenizers", "jinja2", "huggingface_hub", "numba", "llguidance", "psutil")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(
    context_settings={
        "allow_extra_args": True,
        "auto_envvar_prefix": "CACHEWALL_BACKEND",
        "help_option_names": ["-h", "--help"],
    }
)
def main(
    context: typer.Context,
    model: Annotated[str, typer.Option(metavar="ID_OR_DIR", help="The model: a Hugging Face id or a folder.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = Settings.host,
    port: Annotated[
        int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="The port to listen on.")
    ] = Settings.port,
    kv_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help="Tokens in the KV pool. Default: 1 GiB, or what a GPU has left."),
    ] = None,
    max_model_len: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help="Tokens of prompt plus output. Default: at most half of the pool."),
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Require this Bearer key.")] = None,
    unsalted: Annotated[
        Literal["private", "shared"], typer.Option(help="Whether requests without cache_salt share a cache.")
    ] = Settings.unsalted,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name in requests. Default: --model.")
    ] = None,
    embedding_model: Annotated[
        str | None,
        typer.Option(metavar="ID_OR_DIR", help="A sentence-transformers model to serve beside --model, on the CPU."),
    ] = None,
    served_embedding_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="That model's name in requests. Default: --embedding-model.")
    ] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where to compute.")] = Settings.device,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16"],
        typer.Option(help="The number format. With auto: fp32 on a CPU, else bf16 if supported."),
    ] = Settings.dtype,
    quantization: Annotated[
        Literal["none", "int8", "int4"],
        typer.Option(help="Round the weights to integers, which is smaller and faster."),
    ] = Settings.quantization,
    reasoning_parser: Annotated[
        Literal["auto", "none"], typer.Option(help="With none, a model's thinking stays in its content.")
    ] = Settings.reasoning_parser,
    allow_plain_fallback: Annotated[
        bool,
        typer.Option("--allow-plain-fallback", help="On a GPU, use plain PyTorch if the kernels fail their check."),
    ] = Settings.allow_plain_fallback,
    max_running: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most sequences in one step.")
    ] = Settings.max_running,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="The most sequences that may wait.")
    ] = Settings.max_queue,
    chunk_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Prompt tokens in one step. Default: 256, or 2048 on a GPU.")
    ] = None,
    drain_seconds: Annotated[
        int, typer.Option(metavar="N", min=0, help="How long SIGTERM waits for open requests.")
    ] = Settings.drain_seconds,
    cache_seconds: Annotated[
        int, typer.Option(metavar="N", min=0, help="How long an unused prefix stays cached before it is zeroed.")
    ] = Settings.cache_seconds,
    role: Annotated[
        Literal["both", "prefill", "decode"],
        typer.Option(help="Its part in split serving, where decode serves the API."),
    ] = Settings.role,
    prefill: Annotated[
        list[str] | None, typer.Option(metavar="URL...", help="The prefill workers of --role decode.")
    ] = None,
    transfer_host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The one address that the KV channel binds. Default: --host.")
    ] = None,
    watch_stdin: Annotated[bool, typer.Option(hidden=True, help="Exit when a parent's pipe closes.")] = False,
) -> None:
    """Run the paged-KV inference server."""
    _require_backend_extra()
    if api_key is not None:
        api_key = api_key.strip()
        if not api_key:
            _refuse("--api-key is empty")
    prefill_urls = _prefill_urls(prefill or [], context.args)
    if bool(prefill_urls) != (role == "decode"):
        _refuse("--role decode and --prefill go together")
    if role != "both" and api_key is None:
        _refuse("split serving needs the same --api-key on every worker, for the control messages")
    if role == "both" and transfer_host:
        _refuse("--transfer-host is for --role prefill or decode")
    if served_embedding_model_name and not embedding_model:
        _refuse("--served-embedding-model-name needs --embedding-model")
    if embedding_model and role == "prefill":
        _refuse("--embedding-model is not for --role prefill, which serves no API")
    settings = Settings(
        model=model,
        host=host,
        port=port,
        kv_tokens=kv_tokens,
        max_model_len=max_model_len,
        api_key=api_key,
        unsalted=unsalted,
        served_model_name=served_model_name,
        embedding_model=embedding_model or None,
        served_embedding_model_name=served_embedding_model_name,
        device=device,
        dtype=dtype,
        quantization=quantization,
        reasoning_parser=reasoning_parser,
        allow_plain_fallback=allow_plain_fallback,
        drain_seconds=drain_seconds,
        max_running=max_running,
        max_queue=max_queue,
        chunk_tokens=chunk_tokens,
        cache_seconds=cache_seconds,
        role=role,
        prefill=prefill_urls,
        transfer_host=transfer_host,
    )
    if settings.embedding_name == settings.name:
        _refuse("--model and --embedding-model must be served under different names")
    _serve_and_exit(settings, watch_stdin=watch_stdin)


def _require_backend_extra() -> None:
    for name in _EXTRA_MODULES:
        if find_spec(name) is None:
            _refuse(f"{name} is not installed. Install cachewall with its extra: pip install '.[backend]'")


def _prefill_urls(option_values: list[str], extra_args: list[str]) -> tuple[str, ...]:
    """Return the distinct base URLs of `--prefill`. In `--prefill A B`, B arrives as an extra argument."""
    if extra_args and not option_values:
        _refuse(f"unexpected argument {extra_args[0]!r}")
    urls = []
    for value in [*option_values, *extra_args]:
        url = value.rstrip("/").removesuffix("/v1")
        if not re.fullmatch(r"https?://[^/@\s,]+(/[^\s,?#]*)?", url):
            _refuse(f"--prefill takes URLs such as http://prefill-0:8000, not {url!r}")
        if url not in urls:
            urls.append(url)
    return tuple(urls)


def _serve_and_exit(settings: Settings, *, watch_stdin: bool) -> NoReturn:
    try:
        listener = listen(settings.host, settings.port)
    except ListenError as error:
        _refuse(str(error))
    logging.basicConfig(format="backend: %(message)s")
    logging.getLogger("cachewall_backend").setLevel(logging.INFO)

    # Idle compute threads spin for milliseconds by default, which starves workers that share a host.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    from cachewall_backend.server import serve  # Late, since importing torch takes seconds.

    status = uvloop.run(serve(settings, listener, watch_stdin=watch_stdin))
    os._exit(status)  # Python would wait for threads that cannot be interrupted: a download, or a silent peer's.


def _refuse(message: str) -> NoReturn:
    """Print a usage error, and exit with status 2."""
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(2)


if __name__ == "__main__":
    app(prog_name="cachewall backend")
