"""The options that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG = Path("cachewall.yaml")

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

Tenant = Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")]
IncidentIds = Annotated[list[str], typer.Argument(metavar="ID...", help="As `cachewall incidents` lists them.")]
Note = Annotated[str, typer.Option(metavar="TEXT", help="Words to keep with it.")]
