"""The commands and their options. Each imports what it needs when it runs, so that all start quickly."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from cachewall.cli.audit_options import audit
from cachewall.cli.output import Format, UsageError, usage_errors
from cachewall.cli.times import window_of

app = typer.Typer(
    help="A multi-tenant gateway for LLM APIs that keeps each tenant's prompt cache apart.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[Path, typer.Option("--config", "-c", metavar="FILE", help="The gateway's configuration.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help="In UTC: 2026-12, 2026-12-25, 2026-12-25T14:00 or 2h.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="As --since; a day or month counts to its end.")]
Replica = Annotated[str, typer.Argument(help="Its name, such as pool/vllm-0:8000, or its URL.")]
LogLevel = Annotated[Literal["info", "warning", "error"], typer.Option(help="`info` logs every request.")]

_DEFAULT_CONFIG = Path("cachewall.yaml")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a configuration, two tenants' policies and their keys. Nothing is overwritten."""
    from cachewall.cli.init import initialize

    written = initialize(folder)
    for path in written:
        typer.echo(f"wrote {path}")
    typer.echo(f"Start it with: cachewall up --dir {folder}" if written else f"{folder} is already set up.")


@app.command()
def up(
    folder: Annotated[Path, typer.Option("--dir", metavar="DIR", help="Where the configuration is.")] = Path(),
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="The gateway's port.")] = None,
) -> None:
    """Run the bundled backend and the gateway on loopback, after `init` if need be."""
    from cachewall.cli.up import run_up

    raise typer.Exit(run_up(folder, port))


@app.command()
def serve(
    config: ConfigFile = _DEFAULT_CONFIG,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes. More than one needs Redis.")] = 1,
    log_level: LogLevel = "info",
) -> None:
    """Run the gateway."""
    from cachewall.cli.serve import run_serve

    raise typer.Exit(run_serve(config, log_level, workers))


@app.command()
def usage(
    config: ConfigFile = _DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    requests: Annotated[bool, typer.Option("--requests", help="A row for each request, not each day.")] = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show the true ledger: tokens and cost per day, tenant and model."""
    from cachewall.cli.usage import Query, run_usage

    run_usage(config, Query(window_of(since, until), tenant, model), _format(as_json, as_csv), per_request=requests)


@app.command()
def check(config: ConfigFile = _DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Validate the configuration, and show each tenant's effective policy and walls."""
    from cachewall.cli.check import run_check

    raise typer.Exit(run_check(config, as_json=as_json))


@app.command()
def probe(
    config: ConfigFile = _DEFAULT_CONFIG,
    as_json: AsJson = False,
    intrusive: Annotated[bool, typer.Option("--intrusive", help="Also send what can trip a faulty engine.")] = False,
) -> None:
    """Read capacity, prove the walls and calibrate the hold now, and store the results."""
    from cachewall.cli.probe import run_probe

    raise typer.Exit(run_probe(config, as_json=as_json, intrusive=intrusive))


@app.command()
def incidents(
    config: ConfigFile = _DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List incidents, newest first."""
    from cachewall.cli.incidents import list_incidents

    list_incidents(config, window_of(since, until), _format(as_json, as_csv))


@app.command()
def served(
    replica: Replica,
    config: ConfigFile = _DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List the tenants that a replica served in a window."""
    from cachewall.cli.incidents import list_served

    list_served(config, replica, window_of(since, until), _format(as_json, as_csv))


@app.command()
def quarantine(
    replica: Annotated[str | None, typer.Argument(help="Its name or URL. Without one, list the quarantines.")] = None,
    config: ConfigFile = _DEFAULT_CONFIG,
    reason: Annotated[str, typer.Option(help="For the record.")] = "by the operator",
    as_json: AsJson = False,
) -> None:
    """Take a replica out of service until it is released."""
    from cachewall.cli import incidents

    incidents.quarantine(config, replica, reason, _format(as_json, False))


@app.command()
def erase(
    tenant: Annotated[str, typer.Argument(help="The tenant's name.")],
    config: ConfigFile = _DEFAULT_CONFIG,
    removed: Annotated[bool, typer.Option("--removed", help="Its policy is gone already.")] = False,
    as_json: AsJson = False,
) -> None:
    """Zero all that a tenant has left in the bundled backend, on every replica."""
    from cachewall.cli.erase import run_erase

    raise typer.Exit(run_erase(config, tenant, _format(as_json, False), removed=removed))


@app.command()
def release(
    replica: Replica,
    config: ConfigFile = _DEFAULT_CONFIG,
    lift_cap: Annotated[bool, typer.Option("--lift-cap", help="Also lift a boundary probe's cap.")] = False,
) -> None:
    """End a replica's quarantine."""
    from cachewall.cli import incidents

    incidents.release(config, replica, lift_cap=lift_cap)


app.command()(audit)


@app.command()
def key() -> None:
    """Print a new API key, and the line for a policy's api_keys."""
    from cachewall.auth.keys import hash_key, new_key

    secret = new_key()
    typer.echo(f"{secret}\n{hash_key(secret)}")
    if sys.stdout.isatty():
        typer.echo("Give the first line to the tenant, and add the second to its api_keys.", err=True)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def backend(context: typer.Context) -> None:
    """Run the paged-KV inference server."""
    from cachewall.cli.backend import COMMAND

    os.execv(COMMAND[0], [*COMMAND, *context.args])


def _format(as_json: bool, as_csv: bool) -> Format:
    if as_json and as_csv:
        raise UsageError("choose one of --json and --csv")
    return "json" if as_json else "csv" if as_csv else "table"


def main() -> None:
    with usage_errors():
        app(prog_name="cachewall")
