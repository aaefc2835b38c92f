"""`cachewall tenant` and `cachewall key`: changing and listing tenants, straight in the store."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import yaml

from cachewall.cli.init import PRIVATE_MODE, create_file
from cachewall.cli.output import Format, print_json, print_line, print_note, print_rows
from cachewall.cli.session import operator_name
from cachewall.config.document import Document, decode_text, parse_document
from cachewall.config.json_document import parse_json_document
from cachewall.config.load import Config, load_valid_part
from cachewall.config.policy import ManagedPolicy
from cachewall.config.problems import UsageError
from cachewall.config.reader import read_as
from cachewall.config.scanner import read_content
from cachewall.reports.tenants import changes_table, keys_table, own_policy, tenant_names, tenants_table
from cachewall.state.state import connected_store, durability_warnings
from cachewall.state.store import Store
from cachewall.state.tenant_copy import TenantCopy
from cachewall.state.tenant_records import TenantRecord
from cachewall.tenants.managed.editor import NewKey, TenantEditor
from cachewall.tenants.managed.merging import TenantMerger
from cachewall.tenants.managed.stored_policy import shown_file_policy, shown_policy
from cachewall.tenants.managed.transfer import export_tenants, import_tenants


class StoredTenants(NamedTuple):
    """An open store, and the tenants as they were when it was opened."""

    store: Store
    config: Config  # with the managed tenants
    copy: TenantCopy
    editor: TenantEditor


Action = Callable[[StoredTenants], Awaitable[None]]


async def read_tenants(store: Store, file_config: Config) -> StoredTenants:
    """Read the managed tenants from an open store. Raises `StoreError`."""
    copy = TenantCopy(store)
    await copy.sync()
    config = TenantMerger().merge(file_config, copy.current)
    return StoredTenants(store, config, copy, TenantEditor(store, lambda: config))


def add_tenant(
    path: Path, tenant: str, options: dict[str, object], policy_path: Path | None, *, replacing: bool
) -> None:
    """Add a tenant, with the policy in a file or with the one that the options give."""
    if policy_path and options:
        raise UsageError("give the policy either with --policy or with the other options")
    if policy_path:
        document = replace(parse_document(policy_path, read_content(str(policy_path))), holds_secrets=True)
    else:
        document = _document_of(options)

    def precondition(record: TenantRecord | None) -> None:
        if record and not replacing:
            raise UsageError(f"the tenant {tenant} exists already; give --replace to change its policy")

    async def action(tenants: StoredTenants) -> None:
        names_enabled = document.deepest_node(("enabled",)) is not document.root
        saved = await tenants.editor.put(
            tenant, document, operator_name(), precondition, stays_disabled=not names_enabled
        )
        if saved.is_new:
            print(f"Added {tenant}. Give it a key with: cachewall key add {tenant} NAME")
        else:
            print_line(f"Replaced the policy of {tenant}. Changes: {saved.changes or 'none'}")

    _run(path, action, writes=True)


def set_enabled(path: Path, tenant: str, *, enabled: bool) -> None:
    """Enable or disable a tenant."""

    async def action(tenants: StoredTenants) -> None:
        await tenants.editor.set_enabled(tenant, operator_name(), enabled=enabled)
        print(f"{'Enabled' if enabled else 'Disabled'} {tenant}.")

    _run(path, action, writes=True)


def remove_tenant(path: Path, tenant: str) -> None:
    """Remove a tenant."""

    async def action(tenants: StoredTenants) -> None:
        await tenants.editor.remove(tenant, operator_name())
        print(f"Removed {tenant}. To zero its cache in the bundled backend: cachewall erase {tenant} --removed")

    _run(path, action, writes=True)


def list_tenants(path: Path, output: Format) -> None:
    """Print a row for each tenant."""

    async def action(tenants: StoredTenants) -> None:
        print_rows(*tenants_table(tenants.config, tenant_names(tenants.config)), output)

    _run(path, action)


def show_tenant(path: Path, tenant: str, *, as_json: bool) -> None:
    """Print a tenant's policy, in the form that `add --policy` reads."""

    async def action(tenants: StoredTenants) -> None:
        policy = own_policy(tenants.config, tenant)
        record = tenants.copy.records.get(tenant)
        shown = shown_policy(record) if isinstance(policy, ManagedPolicy) and record else shown_file_policy(policy)
        if as_json:
            print_json(shown)
        else:
            sys.stdout.write(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))

    _run(path, action)


def list_changes(path: Path, tenant: str | None, output: Format) -> None:
    """Print the log of changes."""

    async def action(tenants: StoredTenants) -> None:
        print_rows(*await changes_table(tenants.store, tenant), output)

    _run(path, action)


def run_export(path: Path, target: Path | None) -> None:
    """Write all managed tenants to a new file that only its owner can read, or else to standard output."""

    async def action(tenants: StoredTenants) -> None:
        text = export_tenants(tenants.copy.records.values()).decode()
        if target is None:
            sys.stdout.write(text)
            return
        try:
            create_file(target, text, PRIVATE_MODE)
        except OSError as error:
            raise UsageError(f"cannot write {target}: {error.strerror}") from None
        print_line(f"Wrote {target}.")

    _run(path, action)


def run_import(path: Path, source: Path, *, replacing: bool) -> None:
    """Add the tenants of an export. A source of `-` is standard input."""
    try:
        text = decode_text(sys.stdin.buffer.read() if str(source) == "-" else source.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{source} {error}") from None

    async def action(tenants: StoredTenants) -> None:
        count = await import_tenants(
            tenants.store, tenants.config, str(source), text, operator_name(), replace=replacing
        )
        print(f"Tenants imported: {count}.")

    _run(path, action, writes=True)


def add_key(path: Path, tenant: str, name: str, expires: str | None, *, as_json: bool) -> None:
    """Make a key, and print it this once."""
    wanted = read_as(NewKey, _document_of({"name": name, "expires": expires}), defaults={})

    async def action(tenants: StoredTenants) -> None:
        key = await tenants.editor.add_key(tenant, wanted, operator_name())
        if as_json:
            print_json({"key": key, "name": wanted.name, "expires": wanted.expires})
            return
        print(key)
        if sys.stdout.isatty():
            print("Give this key to the tenant. It is not shown again.", file=sys.stderr)

    _run(path, action, writes=True)


def list_keys(path: Path, tenant: str, output: Format) -> None:
    """Print a row for each of a tenant's keys."""

    async def action(tenants: StoredTenants) -> None:
        print_rows(*await keys_table(tenants.store, own_policy(tenants.config, tenant), tenants.copy.records), output)

    _run(path, action)


def revoke_key(path: Path, tenant: str, name: str) -> None:
    """Revoke a key."""

    async def action(tenants: StoredTenants) -> None:
        await tenants.editor.revoke_key(tenant, name, operator_name())
        print(f"Revoked the key {name} of {tenant}.")

    _run(path, action, writes=True)


def _document_of(values: dict[str, object]) -> Document:
    return parse_json_document(json.dumps(values).encode())


def _run(path: Path, action: Action, *, writes: bool = False) -> None:
    """Run an action, and then warn of what is wrong beside it. A broken policy file does not keep it from running."""

    async def run(file_config: Config) -> None:
        async with connected_store(file_config.settings) as store:
            tenants = await read_tenants(store, file_config)
            warnings = [str(each.problem) for each in file_config.problems]
            if writes:
                warnings += await durability_warnings(tenants.store)
            await action(tenants)
            for warning in warnings:
                print_note(f"warning: {warning}")

    asyncio.run(run(load_valid_part(path)))
