"""Working out which endpoint to audit, from the options and the environment."""

import os
from urllib.parse import urlsplit

from cachewall.audit.plan import Api, Target
from cachewall.config import values
from cachewall.config.problems import UsageError

AZURE_API_VERSION = "2024-10-21"

_AZURE_HOSTS = (".azure.com", ".azure.us", ".azure.cn", ".azure-api.net")


def first_target(
    api: Api | None, url: str | None, model: str | None, key: str | None, api_version: str | None
) -> Target:
    """Return the first tenant's target, with the environment filling in what the options leave out.

    A key from the environment goes only to the kind of endpoint that its variable is for.
    """
    url = url or _url_from_environment()
    is_azure_endpoint = url == os.environ.get("AZURE_ENDPOINT")
    api = api or _guess_api(url, is_azure_endpoint=is_azure_endpoint)
    if api == "azure":
        model = model or os.environ.get("DEPLOYMENT")
        key = key or os.environ.get("AZURE_KEY")
    model = model or os.environ.get("MODEL")
    if not is_azure_endpoint:
        key = key or os.environ.get("API_KEY")
    if not model:
        _base_url(url)  # A wrong URL is the first thing to mend.
        raise UsageError("give --model")
    return checked_target(api, url, model, key or None, api_version)


def checked_target(api: Api, url: str, model: str, key: str | None, api_version: str | None) -> Target:
    """Validate and tidy the parts of a target."""
    if api == "azure":
        api_version = api_version or AZURE_API_VERSION
    elif api_version:
        raise UsageError("--api-version is for Azure")
    if key:
        key = key.strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError("a key has a character that a header cannot carry")
    return Target(api, _base_url(url), model.strip(), key, api_version or None)


def _url_from_environment() -> str:
    base_url = os.environ.get("BASE_URL")
    azure_endpoint = os.environ.get("AZURE_ENDPOINT")
    if base_url and azure_endpoint:
        raise UsageError("both BASE_URL and AZURE_ENDPOINT are set; choose one with --base-url")
    url = base_url or azure_endpoint
    if not url:
        raise UsageError("there is no default target: give --base-url, --model and --api-key")
    return url


def _guess_api(url: str, *, is_azure_endpoint: bool) -> Api:
    parts = urlsplit(_base_url(url))
    host = parts.hostname or ""
    if host.endswith(".anthropic.com") or parts.path.endswith("/anthropic"):
        return "anthropic"
    if is_azure_endpoint or host.endswith(_AZURE_HOSTS):
        return "azure"
    return "openai"


def _base_url(text: str) -> str:
    """Validate a base URL. The full URL of a route is accepted too."""
    try:
        url = values.url(text.strip())
    except ValueError as error:
        raise UsageError(f"the base URL: {error}") from None
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/messages")
