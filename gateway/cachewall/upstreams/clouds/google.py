"""Access tokens for Vertex AI, from a file of credentials or from the metadata server."""

from datetime import UTC
from typing import Any

import requests
from google.auth import compute_engine, identity_pool
from google.auth.transport.requests import Request
from google.oauth2.credentials import Credentials as UserCredentials
from google.oauth2.service_account import Credentials as ServiceAccountCredentials

from cachewall.config.clouds import GoogleIdentity
from cachewall.config.network import ProxyUrl
from cachewall.upstreams.clouds.credentials import BearerToken, Credential
from cachewall_wire.job_thread import JobThread

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_TIMEOUT_S = 8
_READERS = {
    "service_account": ServiceAccountCredentials.from_service_account_info,
    "external_account": identity_pool.Credentials.from_info,
    "authorized_user": UserCredentials.from_authorized_user_info,
}


class GoogleSource:
    """Gets tokens with Google's library, which blocks, on a thread of its own."""

    name = "Google"

    def __init__(self, identity: GoogleIdentity, proxy: ProxyUrl | None) -> None:
        self._identity = identity
        self._thread = JobThread("google")
        self._session = requests.Session()
        self._transport = Request(self._session)
        self._options: dict[str, Any] = {"timeout": _TIMEOUT_S}
        if identity.source == "metadata":  # It is on this machine's own link, where no proxy reaches.
            self._session.trust_env = False
        elif proxy is not None:
            self._options["proxies"] = {"http": proxy.value, "https": proxy.value}

    async def fetch(self) -> Credential:
        """Get a token."""
        return await self._thread.run(self._fetch)

    async def aclose(self) -> None:
        """Close the connections to Google."""
        self._session.close()

    def _fetch(self) -> Credential:
        if self._identity.source == "metadata":
            credentials = compute_engine.Credentials(scopes=_SCOPES)
        else:
            content = self._identity.file_content()
            read_credentials = _READERS[str(content["type"])]
            credentials = read_credentials(content, scopes=_SCOPES)
        credentials.refresh(_Requester(self._transport, self._options))
        expires_at = credentials.expiry.replace(tzinfo=UTC).timestamp()
        return Credential(BearerToken(credentials.token), expires_at)


class _Requester:
    """The library's transport, with the gateway's own timeout and proxy."""

    def __init__(self, transport: Any, options: dict[str, Any]) -> None:
        self.session = transport.session
        self._transport = transport
        self._options = options

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._transport(*arguments, **(options | self._options))
