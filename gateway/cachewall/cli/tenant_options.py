"""The commands `cachewall tenant` and `cachewall key`, and their options. `tenants.py` carries them out."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cachewall.cli.options import DEFAULT_CONFIG, AsCsv, AsJson, ConfigFile, Tenant
from cachewall.cli.output import output_format
from cachewall.config.problems import UsageError

tenant_commands = typer.Typer(help="Add, list and change the tenants in the store.", no_args_is_help=True)
key_commands = typer.Typer()

KeyName = Annotated[str | None, typer.Argument(metavar="NAME", help="The key's name.")]
KeyNameOption = Annotated[str | None, typer.Option("--name", metavar="NAME", help="Another way to give the name.")]


@tenant_commands.command("add")
def add_tenant(
    tenant: Tenant,
    config: ConfigFile = DEFAULT_CONFIG,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="The profile to start from.")] = None,
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME", help="Allow this model. Repeat it for more.")
    ] = None,
    cost_per_day: Annotated[str | None, typer.Option(metavar="AMOUNT", help="The budget for a day.")] = None,
    cost_per_month: Annotated[str | None, typer.Option(metavar="AMOUNT", help="The budget for a month.")] = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="Take the whole policy from this file.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace its policy if it exists. Keys stay.")] = False,
) -> None:
    """Add a tenant."""
    from cachewall.cli import tenants

    budgets = {"cost_per_day": cost_per_day, "cost_per_month": cost_per_month}
    limits = {name: amount for name, amount in budgets.items() if amount is not None}
    options = {"profile": profile, "models": models or None, "limits": limits or None}
    given: dict[str, object] = {name: value for name, value in options.items() if value is not None}
    tenants.add_tenant(config, tenant, given, policy, replacing=replace)


@tenant_commands.command("list")
def list_tenants(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """List all tenants, with those that have files."""
    from cachewall.cli import tenants

    tenants.list_tenants(config, output_format(as_json=as_json, as_csv=as_csv))


@tenant_commands.command()
def show(tenant: Tenant, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Print a tenant's policy."""
    from cachewall.cli import tenants

    tenants.show_tenant(config, tenant, as_json=as_json)


@tenant_commands.command()
def enable(tenant: Tenant, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Let a disabled tenant call again."""
    from cachewall.cli import tenants

    tenants.set_enabled(config, tenant, enabled=True)


@tenant_commands.command()
def disable(tenant: Tenant, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Refuse a tenant's requests, and keep its keys."""
    from cachewall.cli import tenants

    tenants.set_enabled(config, tenant, enabled=False)


@tenant_commands.command()
def remove(tenant: Tenant, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Remove a tenant, with its keys and credentials."""
    from cachewall.cli import tenants

    tenants.remove_tenant(config, tenant)


@tenant_commands.command("log")
def show_log(
    tenant: Annotated[str | None, typer.Argument(metavar="TENANT", help="Show only this tenant.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List who changed what and when, oldest first."""
    from cachewall.cli import tenants

    tenants.list_changes(config, tenant, output_format(as_json=as_json, as_csv=as_csv))


@tenant_commands.command()
def export(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="A new file, if not standard output.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write all managed tenants as JSON.

    It has their keys' hashes, and their credentials encrypted with the gateway's secret.
    """
    from cachewall.cli import tenants

    tenants.run_export(config, file)


@tenant_commands.command("import")
def import_tenants(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An export, or - for standard input.")],
    config: ConfigFile = DEFAULT_CONFIG,
    replace: Annotated[bool, typer.Option("--replace", help="Also replace tenants that the store has.")] = False,
) -> None:
    """Add the tenants of an export.

    If any of them is wrong, none is added.
    """
    from cachewall.cli import tenants

    tenants.run_import(config, file, replacing=replace)


@key_commands.callback(invoke_without_command=True)
def key(context: typer.Context) -> None:
    """Make, list and revoke API keys.

    With no command, it prints a new key, and its hash for the api_keys of a policy file.
    """
    from cachewall.tenants.keys import hash_key, new_key

    if context.invoked_subcommand:
        return
    secret = new_key()
    typer.echo(f"{secret}\n{hash_key(secret)}")
    if sys.stdout.isatty():
        typer.echo("Give the first line to the tenant, and add the second to its api_keys.", err=True)


@key_commands.command("add")
def add_key(
    tenant: Tenant,
    name: KeyName = None,
    config: ConfigFile = DEFAULT_CONFIG,
    name_option: KeyNameOption = None,
    expires: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Its last day or its end, in UTC: 2027-06-30 or 2027-06-30T12:00."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key for a managed tenant, and print it."""
    from cachewall.cli import tenants

    tenants.add_key(config, tenant, _one_name(name, name_option), expires, as_json=as_json)


@key_commands.command("list")
def list_keys(
    tenant: Tenant, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False, as_csv: AsCsv = False
) -> None:
    """List a tenant's keys, with their expiry and last use."""
    from cachewall.cli import tenants

    tenants.list_keys(config, tenant, output_format(as_json=as_json, as_csv=as_csv))


@key_commands.command()
def revoke(
    tenant: Tenant, name: KeyName = None, config: ConfigFile = DEFAULT_CONFIG, name_option: KeyNameOption = None
) -> None:
    """Revoke a managed tenant's key."""
    from cachewall.cli import tenants

    tenants.revoke_key(config, tenant, _one_name(name, name_option))


def _one_name(argument: str | None, option: str | None) -> str:
    name = option if argument is None else argument
    if name is None or option not in (None, name):
        raise UsageError("give the key's name once, after the tenant's")
    return name
