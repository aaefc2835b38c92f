"""The options of `cachewall audit`, and the targets that they and the environment name."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

from cachewall.audit.plan import Api, Plan, Target
from cachewall.cli.output import UsageError
from cachewall.config import values

_AZURE_VERSION = "2024-10-21"
_AZURE_HOSTS = (".azure.com", ".azure.us", ".azure.cn", ".azure-api.net")
_ONLY_FOR = {"n": "canary", "workers": "canary", "trials": "neighbour", "samples": "timing", "alpha": "timing"}


def _target(text: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Target", **more)


def _size(text: str, default: object, least: float = 1, most: float = 10**6) -> Any:
    return typer.Option(help=text, min=least, max=most, show_default=str(default), rich_help_panel="Checks")


def audit(
    check: Annotated[Literal["canary", "neighbour", "timing", "boundary", "signals", "all"], typer.Argument()],
    base_url: Annotated[str | None, _target("As its SDK takes it. Or BASE_URL, or AZURE_ENDPOINT.", "URL")] = None,
    model: Annotated[str | None, _target("Or MODEL, or DEPLOYMENT.")] = None,
    api_key: Annotated[str | None, _target("Or API_KEY, or AZURE_KEY.", "KEY")] = None,
    other_api_key: Annotated[str | None, _target("A second tenant's.", "KEY", envvar="OTHER_API_KEY")] = None,
    other_base_url: Annotated[str | None, _target("If it differs.", "URL", envvar="OTHER_BASE_URL")] = None,
    other_model: Annotated[str | None, _target("If it differs.", envvar="OTHER_MODEL")] = None,
    api: Annotated[Api | None, _target("Default: by the URL's host, else openai.")] = None,
    api_version: Annotated[str | None, _target(f"Azure's. Default: {_AZURE_VERSION}.")] = None,
    n: Annotated[int | None, _size("canary: requests.", Plan.n)] = None,
    workers: Annotated[int | None, _size("canary: requests at once.", Plan.workers, most=1000)] = None,
    trials: Annotated[int | None, _size("neighbour: trials.", Plan.trials)] = None,
    samples: Annotated[int | None, _size("timing: hits, and misses, for each key.", Plan.samples)] = None,
    alpha: Annotated[float | None, _size("timing: the significance level.", Plan.alpha, 1e-100, 0.5)] = None,
    prompt_tokens: Annotated[int | None, _size("The length of a prompt.", Plan.prompt_tokens, 32)] = None,
    warm_sends: Annotated[int | None, _size("Sends that fill the cache.", "1; 3 on Azure", most=100)] = None,
    context_tokens: Annotated[int | None, _size("The endpoint's limit.", "as advertised", 64, 10**7)] = None,
    recorded: Annotated[Path | None, typer.Option("--from", metavar="FILE.csv", help="timing: recorded times.")] = None,
    budget_tokens: Annotated[int | None, typer.Option(min=1, help="Stop before using more than this.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before spending.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a report.")] = None,
) -> None:
    """Find out whether an endpoint leaks. Exits with 0 for no evidence, 1 for a leak, 3 if inconclusive."""
    if not (find_spec("scipy") and find_spec("matplotlib")):
        raise UsageError("this needs SciPy and matplotlib. Install cachewall with its extra: pip install '.[audit]'")
    from cachewall.cli.audit import Output, run_audit, run_recorded

    sizes: dict[str, Any] = {"n": n, "workers": workers, "trials": trials, "samples": samples, "alpha": alpha}
    sizes |= {"prompt_tokens": prompt_tokens, "warm_sends": warm_sends, "context_tokens": context_tokens}
    sizes = {name: value for name, value in sizes.items() if value is not None}
    if stray := next((name for name in sizes if check not in ("all", _ONLY_FOR.get(name, check))), None):
        raise UsageError(f"--{stray} is for the check {_ONLY_FOR[stray]}")
    output = Output(as_json, report)
    if recorded:
        if check != "timing" or base_url or sizes.keys() - {"alpha"}:
            raise UsageError("--from is for the check timing, and takes no target and no size")
        raise typer.Exit(run_recorded(recorded, Plan(**sizes).alpha, output))
    targets = [own := _own_target(base_url, model, api_key, api, api_version)]
    if other_api_key:
        other = _checked(own.api, other_base_url or own.base_url, other_model or own.model, other_api_key, api_version)
        targets.append(other)
    elif other_base_url or other_model or check == "neighbour":
        raise UsageError("a second tenant needs --other-api-key")
    plan = Plan(**{"warm_sends": 3 if own.api == "azure" else 1} | sizes)
    raise typer.Exit(run_audit(check, targets, plan, budget_tokens, output, ask=not yes))


def _own_target(url: str | None, model: str | None, key: str | None, api: Api | None, version: str | None) -> Target:
    """A key from the environment goes only to the kind of endpoint that its name is for."""
    plain, azure = os.environ.get("BASE_URL"), os.environ.get("AZURE_ENDPOINT")
    if not url and plain and azure:
        raise UsageError("both BASE_URL and AZURE_ENDPOINT are set; choose one with --base-url")
    if not (url := url or plain or azure):
        raise UsageError("there is no default target: give --base-url, --model and --api-key")
    parts = urlsplit(_url(url))
    if not api and ((parts.hostname or "").endswith(".anthropic.com") or parts.path.endswith("/anthropic")):
        api = "anthropic"
    api = api or ("azure" if url == azure or (parts.hostname or "").endswith(_AZURE_HOSTS) else "openai")
    names = ["AZURE_KEY"] * (api == "azure") + ["API_KEY"] * (url != azure)
    models = ["DEPLOYMENT"] * (api == "azure") + ["MODEL"]
    if not (model := model or next(filter(None, map(os.environ.get, models)), None)):
        raise UsageError("give --model")
    return _checked(api, url, model, key or next(filter(None, map(os.environ.get, names)), None), version)


def _checked(api: Api, url: str, model: str, key: str | None, version: str | None) -> Target:
    if version and api != "azure":
        raise UsageError("--api-version is for Azure")
    if key and not ((key := key.strip()).isascii() and key.isprintable()):
        raise UsageError("a key has a character that a header cannot carry")
    return Target(api, _url(url), model.strip(), key, (version or _AZURE_VERSION) if api == "azure" else None)


def _url(text: str) -> str:
    try:
        return values.url(text.strip()).rstrip("/").removesuffix("/chat/completions").removesuffix("/messages")
    except ValueError as error:
        raise UsageError(f"the base URL: {error}") from None
