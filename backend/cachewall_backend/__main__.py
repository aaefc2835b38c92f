"""The `cachewall backend` command."""

import logging
from importlib.util import find_spec
from typing import Annotated, Literal, NoReturn

import typer
import uvloop

from cachewall_backend.settings import Settings
from cachewall_wire.server import ListenError, listen

_EXTRA = ("torch", "safetensors", "tokenizers", "jinja2", "huggingface_hub", "numba", "llguidance")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(context_settings={"auto_envvar_prefix": "CACHEWALL_BACKEND", "help_option_names": ["-h", "--help"]})
def main(
    model: Annotated[str, typer.Option(metavar="ID_OR_DIR", help="A Hugging Face id or a folder.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = Settings.port,
    kv_tokens: Annotated[
        int | None, typer.Option(min=2, help="Tokens in the KV pool. Default: 1 GiB, or what a GPU has left.")
    ] = None,
    max_model_len: Annotated[
        int | None, typer.Option(min=2, help="Prompt plus output. Default: the least of the model's and the pool's.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Require this Bearer key.")] = None,
    unsalted: Annotated[
        Literal["private", "shared"], typer.Option(help="Whether requests without cache_salt share a cache.")
    ] = Settings.unsalted,
    served_model_name: Annotated[str | None, typer.Option(help="The name in requests. Default: --model.")] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where to compute.")] = Settings.device,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16"], typer.Option(help="Default: fp32 on a CPU, else bf16 if it has it.")
    ] = Settings.dtype,
    max_running: Annotated[int, typer.Option(min=1, help="Sequences in one step.")] = Settings.max_running,
    max_queue: Annotated[int, typer.Option(min=0, help="Sequences that may wait.")] = Settings.max_queue,
    chunk_tokens: Annotated[
        int | None, typer.Option(min=1, help="Prompt tokens in one step. Default: 256, or 2048 on a GPU.")
    ] = None,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long SIGTERM waits for open requests.")
    ] = Settings.drain_seconds,
    watch_stdin: Annotated[bool, typer.Option(hidden=True, help="Exit when a parent's pipe closes.")] = False,
) -> None:
    """Run the paged-KV inference server."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        _refuse(f"{missing[0]} is not installed. Install cachewall with its extra: pip install '.[backend]'")
    if api_key is not None and not api_key.strip():
        _refuse("--api-key is empty")
    settings = Settings(
        model=model,
        host=host,
        port=port,
        kv_tokens=kv_tokens,
        max_model_len=max_model_len,
        api_key=api_key and api_key.strip(),
        unsalted=unsalted,
        served_model_name=served_model_name,
        device=device,
        dtype=dtype,
        drain_seconds=drain_seconds,
        max_running=max_running,
        max_queue=max_queue,
        chunk_tokens=chunk_tokens,
    )
    try:
        listener = listen(host, port)
    except ListenError as error:
        _refuse(str(error))
    logging.basicConfig(format="backend: %(message)s")
    logging.getLogger("cachewall_backend").setLevel(logging.INFO)

    from cachewall_backend.server import serve  # Late, since importing torch takes seconds.

    raise typer.Exit(uvloop.run(serve(settings, listener, watch_stdin=watch_stdin)))


def _refuse(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(2)


if __name__ == "__main__":
    app(prog_name="cachewall backend")
