"""The options of `cachewall audit`. They are apart from its work, which is slow to import."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from cachewall.audit.plan import Api, Plan
from cachewall.cli.audit_targets import AZURE_API_VERSION, checked_target, first_target
from cachewall.config.problems import UsageError

Parsed = TypeVar("Parsed")
CheckName = Literal["canary", "neighbour", "timing", "boundary", "signals", "all"]

_AZURE_WARM_SENDS = 3
_CHECK_OF_OPTION = {"n": "canary", "workers": "canary", "trials": "neighbour", "samples": "timing", "alpha": "timing"}


def _option(metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, **settings)


def _size(text: str, default: object, *, minimum: float = 1, maximum: float = 10**6) -> Any:
    return _option("N", f"{text} Default: {default}.", min=minimum, max=maximum)


def audit(
    check: Annotated[CheckName, typer.Argument(metavar="CHECK", help="The check to run.")],
    base_url: Annotated[
        str | None, _option("URL", "The endpoint, as its SDK takes it. Default: $BASE_URL or $AZURE_ENDPOINT.")
    ] = None,
    model: Annotated[str | None, _option("NAME", "The model. Default: $MODEL, or $DEPLOYMENT on Azure.")] = None,
    api_key: Annotated[
        str | None, _option("KEY", "The first tenant's key. Default: $API_KEY, or $AZURE_KEY on Azure.")
    ] = None,
    other_api_key: Annotated[str | None, _option("KEY", "A second tenant's key.", envvar="OTHER_API_KEY")] = None,
    other_base_url: Annotated[
        str | None, _option("URL", "The second tenant's endpoint, if it differs.", envvar="OTHER_BASE_URL")
    ] = None,
    other_model: Annotated[
        str | None, _option("NAME", "The second tenant's model, if it differs.", envvar="OTHER_MODEL")
    ] = None,
    api: Annotated[Api | None, _option(None, "The endpoint's API. Default: by the URL's host, else openai.")] = None,
    api_version: Annotated[
        str | None, _option("VERSION", f"Azure's API version. Default: {AZURE_API_VERSION}.")
    ] = None,
    n: Annotated[int | None, _size("For canary: how many requests to send.", Plan.n)] = None,
    workers: Annotated[int | None, _size("For canary: how many to send at once.", Plan.workers, maximum=1000)] = None,
    trials: Annotated[int | None, _size("For neighbour: how many trials to run.", Plan.trials)] = None,
    samples: Annotated[
        int | None, _size("For timing: how many hits, and misses, to time with each key.", Plan.samples)
    ] = None,
    alpha: Annotated[
        float | None, _option("P", f"For timing: the significance level. Default: {Plan.alpha}.", min=1e-100, max=0.5)
    ] = None,
    prompt_tokens: Annotated[int | None, _size("The length of each prompt.", Plan.prompt_tokens, minimum=32)] = None,
    warm_sends: Annotated[
        int | None, _size("How often to send a prompt to get it cached.", "1, or 3 on Azure", maximum=100)
    ] = None,
    context_tokens: Annotated[
        int | None, _size("The endpoint's context length.", "as advertised", minimum=64, maximum=10**7)
    ] = None,
    system: Annotated[
        Path | None, _option("FILE", "A public prefix's text, to start each prompt of neighbour, timing and signals.")
    ] = None,
    tools: Annotated[
        Path | None, _option("FILE", "The tools of that prefix, in the form of the endpoint's API.")
    ] = None,
    recorded: Annotated[
        Path | None, typer.Option("--from", metavar="FILE.csv", help="For timing: judge recorded times instead.")
    ] = None,
    budget_tokens: Annotated[int | None, _option("N", "Stop before using more tokens than this.", min=1)] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before spending tokens.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    report: Annotated[Path | None, _option("FILE.html", "Also write a report to this file.")] = None,
) -> None:
    """Find out whether an endpoint leaks between tenants.

    \b
    canary     Does one request's text show in another's answer?
    neighbour  Is one key told of a cache hit on the other key's prompt?
    timing     Is one key answered sooner on the other key's prompts?
    boundary   Is a prompt really read at every length that is advertised?
    signals    Which fields and headers tell a cache hit from a miss?
    all        Every check that the given keys allow.

    It exits with 0 for no evidence, 1 for a leak, and 3 if inconclusive.
    """
    if not (find_spec("scipy") and find_spec("matplotlib")):
        raise UsageError("this needs SciPy and matplotlib. Install cachewall with its extra: pip install '.[audit]'")
    from cachewall.cli.audit import Output, run_audit, run_recorded

    sizes = _given_sizes(
        check,
        n=n,
        workers=workers,
        trials=trials,
        samples=samples,
        alpha=alpha,
        prompt_tokens=prompt_tokens,
        warm_sends=warm_sends,
        context_tokens=context_tokens,
    )
    sizes |= _public_prefix(check, system, tools)
    output = Output(as_json, report)
    if recorded:
        if check != "timing" or base_url or any(name != "alpha" for name in sizes):
            raise UsageError("--from is for the check timing, and takes no target and no size")
        raise typer.Exit(run_recorded(recorded, Plan(**sizes).alpha, output))

    first = first_target(api, base_url, model, api_key, api_version)
    targets = [first]
    if other_api_key:
        other_url = other_base_url or first.base_url
        targets.append(checked_target(first.api, other_url, other_model or first.model, other_api_key, api_version))
    elif other_base_url or other_model or check == "neighbour":
        raise UsageError("a second tenant needs --other-api-key")
    if first.api == "azure":
        sizes.setdefault("warm_sends", _AZURE_WARM_SENDS)
    raise typer.Exit(run_audit(check, targets, Plan(**sizes), budget_tokens, output, ask=not yes))


def _given_sizes(check: CheckName, **sizes: float | None) -> dict[str, Any]:
    """Return the sizes that were given. One that is for another check is an error, so that none is ignored."""
    given = {name: value for name, value in sizes.items() if value is not None}
    for name in given:
        if name in _CHECK_OF_OPTION and check not in ("all", _CHECK_OF_OPTION[name]):
            raise UsageError(f"--{name} is for the check {_CHECK_OF_OPTION[name]}")
    return given


def _public_prefix(check: CheckName, system: Path | None, tools: Path | None) -> dict[str, str]:
    """Read the files of a public prefix, as the gateway would."""
    if system is None:
        if tools is not None:
            raise UsageError("--tools goes with --system")
        return {}
    if check in ("canary", "boundary"):
        raise UsageError("--system is for the checks neighbour, timing and signals")
    from cachewall.config.declared_text import parse_text, parse_tools

    prefix = {"system": _parse_file(system, parse_text).value}
    if tools is not None:
        prefix["tools"] = _parse_file(tools, parse_tools).json
    return prefix


def _parse_file(path: Path, parse: Callable[[str], Parsed]) -> Parsed:
    from cachewall.config.document import read_text

    try:
        return parse(read_text(path))
    except ValueError as error:
        raise UsageError(f"the file {path} {error}") from None
