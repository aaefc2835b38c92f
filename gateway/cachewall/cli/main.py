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
    epilog="Run 'cachewall COMMAND --help' for a command's options.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables show a type beside each flag, and cut long choices in two.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

ConfigFile = Annotated[Path, typer.Option("--config", "-c", metavar="FILE", help="The gateway's configuration.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Start at this time, in UTC: 2026-12, 2026-12-25, 2026-12-25T14:00 or 2h (ago)."),
]
Until = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="End at this time, written as for --since. A day or a month counts to its end."),
]

_DEFAULT_CONFIG = Path("cachewall.yaml")
_REPLICA_HELP = "The replica's name, such as pool/vllm-0:8000, or its URL."


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write to.")] = Path()) -> None:
    """Write a first configuration, with two tenants and their keys.

    Nothing is overwritten.
    """
    from cachewall.cli.init import initialize

    written = initialize(folder)
    for path in written:
        typer.echo(f"wrote {path}")
    if written:
        typer.echo(f"Start it with: cachewall up --dir {folder}")
    else:
        typer.echo(f"{folder} is already set up.")


@app.command()
def up(
    folder: Annotated[Path, typer.Option("--dir", metavar="DIR", help="The folder with cachewall.yaml.")] = Path(),
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="PORT", min=0, max=65535, help="The gateway's port, if not the configured one."),
    ] = None,
) -> None:
    """Run the bundled backend and the gateway on this machine.

    Both listen on loopback only. If the folder has no configuration, one is written as by 'cachewall init'.
    """
    from cachewall.cli.up import run_up

    raise typer.Exit(run_up(folder, port))


@app.command()
def serve(
    config: ConfigFile = _DEFAULT_CONFIG,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=256, help="How many processes to run. More than one needs Redis.")
    ] = 1,
    log_level: Annotated[
        Literal["info", "warning", "error"], typer.Option(help="How much to log. At info, every request is logged.")
    ] = "info",
) -> None:
    """Run the gateway."""
    from cachewall.cli.serve import run_serve

    raise typer.Exit(run_serve(config, log_level, workers))


@app.command()
def usage(
    config: ConfigFile = _DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this tenant.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this model.")] = None,
    requests: Annotated[bool, typer.Option("--requests", help="Show a row for each request, not each day.")] = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show tokens and cost by day, tenant and model.

    These are the true counts, with the cache hits that tenants may not be shown.
    """
    from cachewall.cli.usage import UsageFilter, list_requests, list_usage

    usage_filter = UsageFilter(window_of(since, until), tenant, model)
    output = _output_format(as_json=as_json, as_csv=as_csv)
    if requests:
        list_requests(config, usage_filter, output)
    else:
        list_usage(config, usage_filter, output)


@app.command()
def exposure(
    config: ConfigFile = _DEFAULT_CONFIG, since: Since = None, until: Until = None, as_json: AsJson = False
) -> None:
    """Show what crossed between tenants, and the price of isolation.

    For each model it counts the cache hits that a tenant's own history does not explain, by whole days in UTC. It also
    lists the leading texts that three or more tenants send, which you may want to declare public.
    """
    from cachewall.cli.exposure import run_exposure

    run_exposure(config, window_of(since, until), as_json=as_json)


@app.command()
def check(config: ConfigFile = _DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Validate the configuration, and show each tenant's walls.

    It also shows each tenant's effective policy, and what probes may cost. It sends no prompt.
    """
    from cachewall.cli.check import run_check

    run_check(config, as_json=as_json)


@app.command()
def probe(
    config: ConfigFile = _DEFAULT_CONFIG,
    as_json: AsJson = False,
    intrusive: Annotated[
        bool, typer.Option("--intrusive", help="Also send requests that can trip a faulty engine.")
    ] = False,
) -> None:
    """Test the upstreams now, and store the results.

    It reads each replica's capacity, proves that tenants' caches are apart, and calibrates the hold. It exits with 0
    if nothing was found, 1 for a finding, and 3 if something could not be tested.
    """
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

    list_incidents(config, window_of(since, until), _output_format(as_json=as_json, as_csv=as_csv))


@app.command()
def served(
    replica: Annotated[str, typer.Argument(metavar="REPLICA", help=_REPLICA_HELP)],
    config: ConfigFile = _DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List the tenants that a replica has served."""
    from cachewall.cli.replicas import list_served

    list_served(config, replica, window_of(since, until), _output_format(as_json=as_json, as_csv=as_csv))


@app.command()
def quarantine(
    replica: Annotated[str | None, typer.Argument(metavar="REPLICA", help=_REPLICA_HELP)] = None,
    config: ConfigFile = _DEFAULT_CONFIG,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="The reason to record.")] = "by the operator",
    as_json: AsJson = False,
) -> None:
    """Take a replica out of service until it is released.

    Without a replica, it lists those that are in quarantine.
    """
    from cachewall.cli.replicas import run_quarantine

    run_quarantine(config, replica, reason, _output_format(as_json=as_json))


@app.command()
def release(
    replica: Annotated[str, typer.Argument(metavar="REPLICA", help=_REPLICA_HELP)],
    config: ConfigFile = _DEFAULT_CONFIG,
    lift_cap: Annotated[
        bool, typer.Option("--lift-cap", help="Also lift the cap on prompt length that a boundary probe has set.")
    ] = False,
) -> None:
    """End a replica's quarantine."""
    from cachewall.cli.replicas import run_release

    run_release(config, replica, lift_cap=lift_cap)


@app.command()
def erase(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")],
    config: ConfigFile = _DEFAULT_CONFIG,
    removed: Annotated[bool, typer.Option("--removed", help="Accept a tenant whose policy is already gone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Zero all that a tenant has left in the bundled backend.

    It asks every replica. It exits with 1 if one of them failed, and 3 if one is of a kind that cannot erase.
    """
    from cachewall.cli.erase import run_erase

    raise typer.Exit(run_erase(config, tenant, _output_format(as_json=as_json), removed=removed))


app.command()(audit)


@app.command()
def key() -> None:
    """Print a new API key, and its hash for a policy's api_keys."""
    from cachewall.tenants.keys import hash_key, new_key

    secret = new_key()
    typer.echo(f"{secret}\n{hash_key(secret)}")
    if sys.stdout.isatty():
        typer.echo("Give the first line to the tenant, and add the second to its api_keys.", err=True)


# The backend parses all of its arguments itself, even `--help`.
@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def backend(context: typer.Context) -> None:
    """Run the bundled inference server."""
    from cachewall.cli.backend import COMMAND

    os.execv(COMMAND[0], [*COMMAND, *context.args])


def _output_format(*, as_json: bool, as_csv: bool = False) -> Format:
    if as_json and as_csv:
        raise UsageError("choose one of --json and --csv")
    if as_json:
        return "json"
    if as_csv:
        return "csv"
    return "table"


def main() -> None:
    """Run the command that the arguments name."""
    with usage_errors():
        app(prog_name="cachewall")
