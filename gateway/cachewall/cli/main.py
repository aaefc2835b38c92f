"""The commands and their options. Each imports what it needs when it runs, so that all start quickly."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from cachewall.cli.audit_options import audit
from cachewall.cli.options import DEFAULT_CONFIG, AsCsv, AsJson, ConfigFile, IncidentIds, Note, Since, Tenant, Until
from cachewall.cli.output import output_format, usage_errors
from cachewall.cli.tenant_options import key_commands, tenant_commands
from cachewall.config.problems import UsageError
from cachewall.reports.times import window_of

app = typer.Typer(
    help="A multi-tenant gateway for LLM APIs that keeps each tenant's prompt cache apart.",
    epilog="Run 'cachewall COMMAND --help' for a command's options.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables show a type beside each flag, and cut long choices in two.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_REPLICA_HELP = "The replica's name, such as pool/vllm-0:8000, or its URL."


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"cachewall {version('cachewall')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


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
        config = folder / "cachewall.yaml"
        typer.echo(f"Name your upstreams in {config}, and run: cachewall serve -c {config}")
        typer.echo(f"Or, with the extra 'backend', run it on the bundled one: cachewall up --dir {folder}")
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
    config: ConfigFile = DEFAULT_CONFIG,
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
    config: ConfigFile = DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this tenant.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this model.")] = None,
    by: Annotated[
        Literal["key", "user", "tag", "unit"] | None,
        typer.Option(help="Divide each row by API key, user or tag; or show the units that are not tokens."),
    ] = None,
    requests: Annotated[bool, typer.Option("--requests", help="Show a row for each request, not each day.")] = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show tokens and cost by day, tenant and model.

    These are the true counts, with the cache hits that tenants may not be shown.
    """
    from cachewall.cli.usage import list_requests, list_usage
    from cachewall.reports.usage import UsageFilter

    usage_filter = UsageFilter(window_of(since, until), tenant, model)
    output = output_format(as_json=as_json, as_csv=as_csv)
    if requests and by:
        raise UsageError("choose one of --requests and --by")
    if requests:
        list_requests(config, usage_filter, output)
    else:
        list_usage(config, usage_filter, by, output)


@app.command()
def exposure(
    config: ConfigFile = DEFAULT_CONFIG, since: Since = None, until: Until = None, as_json: AsJson = False
) -> None:
    """Show what crossed between tenants, and what isolation costs.

    For each model it counts the cache hits that a tenant's own history does not explain, by whole days in UTC. It also
    lists the leading texts that three or more tenants send, which you may want to declare public.
    """
    from cachewall.cli.exposure import run_exposure

    run_exposure(config, window_of(since, until), as_json=as_json)


@app.command()
def check(
    config: ConfigFile = DEFAULT_CONFIG,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this tenant.")] = None,
    as_json: AsJson = False,
) -> None:
    """Validate the configuration, and show each tenant's walls.

    It also shows each tenant's effective policy, and what probes may cost. It sends no prompt.
    """
    from cachewall.cli.check import run_check

    run_check(config, tenant, as_json=as_json)


@app.command()
def probe(
    config: ConfigFile = DEFAULT_CONFIG,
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
    config: ConfigFile = DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    state: Annotated[str | None, typer.Option(metavar="WORD", help="Only open, acknowledged or resolved.")] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List incidents, newest first."""
    from cachewall.cli.incidents import list_incidents

    list_incidents(config, window_of(since, until), state, output_format(as_json=as_json, as_csv=as_csv))


@app.command()
def acknowledge(ids: IncidentIds, config: ConfigFile = DEFAULT_CONFIG, note: Note = "") -> None:
    """Record that you are dealing with incidents."""
    from cachewall.cli.incidents import update_incidents
    from cachewall.probes import handling

    update_incidents(config, ids, note, handling.acknowledge)


@app.command()
def resolve(ids: IncidentIds, config: ConfigFile = DEFAULT_CONFIG, note: Note = "") -> None:
    """End incidents. One that occurs again is opened again."""
    from cachewall.cli.incidents import update_incidents
    from cachewall.probes import handling

    update_incidents(config, ids, note, handling.resolve)


@app.command()
def served(
    replica: Annotated[str, typer.Argument(metavar="REPLICA", help=_REPLICA_HELP)],
    config: ConfigFile = DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List the tenants that a replica has served."""
    from cachewall.cli.replicas import list_served

    list_served(config, replica, window_of(since, until), output_format(as_json=as_json, as_csv=as_csv))


@app.command()
def quarantine(
    replica: Annotated[str | None, typer.Argument(metavar="REPLICA", help=_REPLICA_HELP)] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="The reason to record.")] = "by the operator",
    as_json: AsJson = False,
) -> None:
    """Take a replica out of service until it is released.

    Without a replica, it lists those that are in quarantine.
    """
    from cachewall.cli.replicas import run_quarantine

    run_quarantine(config, replica, reason, output_format(as_json=as_json))


@app.command()
def release(
    replica: Annotated[str, typer.Argument(metavar="REPLICA", help=_REPLICA_HELP)],
    config: ConfigFile = DEFAULT_CONFIG,
    lift_cap: Annotated[
        bool, typer.Option("--lift-cap", help="Also lift the cap on prompt length that a boundary probe has set.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Release it with no probe.")] = False,
) -> None:
    """End a replica's quarantine, if a canary probe of it is clean. It exits with 1 if that is not."""
    from cachewall.cli.replicas import run_release

    raise typer.Exit(run_release(config, replica, lift_cap=lift_cap, force=force))


@app.command()
def erase(
    tenant: Tenant,
    config: ConfigFile = DEFAULT_CONFIG,
    removed: Annotated[bool, typer.Option("--removed", help="Accept a tenant whose policy is already gone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Zero all that a tenant has left in the bundled backend.

    It asks every replica, and gives a receipt, which goes into the tenant's evidence. It exits with 1 if a
    replica failed, and 3 if one is of a kind that cannot erase.
    """
    from cachewall.cli.erase import run_erase

    raise typer.Exit(run_erase(config, tenant, output_format(as_json=as_json), removed=removed))


app.command()(audit)


@app.command()
def evidence(
    tenant: Tenant,
    config: ConfigFile = DEFAULT_CONFIG,
    since: Since = None,
    until: Until = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the page to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Gather the evidence of one tenant's isolation.

    For whole days in UTC, it has each model's walls and proofs, how the tenant's requests were treated, and the
    incidents and erasures that concern it. It names no other tenant, so you can hand it over.
    """
    from cachewall.cli.evidence import run_evidence

    run_evidence(config, tenant, window_of(since, until), html, as_json=as_json)


@app.command("import")
def import_configuration(
    gateway: Annotated[Literal["litellm"], typer.Argument(metavar="litellm", help="The gateway that it is from.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Its config.yaml.")],
    folder: Annotated[Path, typer.Option("--dir", metavar="DIR", help="The folder to write to.")] = Path(),
) -> None:
    """Write a configuration from that of a LiteLLM proxy.

    It lists by line what it could not carry over. Nothing is overwritten.
    """
    from cachewall.cli.import_litellm import run_import

    run_import(file, folder)


app.add_typer(tenant_commands, name="tenant")
app.add_typer(key_commands, name="key")


# The backend parses all of its arguments itself, even `--help`.
@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def backend(context: typer.Context) -> None:
    """Run the bundled inference server."""
    from cachewall.cli.backend import COMMAND

    os.execv(COMMAND[0], [*COMMAND, *context.args])


def main() -> None:
    """Run the command that the arguments name."""
    with usage_errors():
        app(prog_name="cachewall")
