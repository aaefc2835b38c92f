"""Access tokens for Azure OpenAI, from the pod's Entra workload identity."""

import asyncio
import time

from azure.core.credentials import AccessToken
from azure.core.exceptions import AzureError
from azure.identity.aio import WorkloadIdentityCredential

from cachewall.telemetry.logs import fields, log
from cachewall_wire.errors import ApiError

_SCOPE = "https://cognitiveservices.azure.com/.default"
_RENEW_BEFORE_EXPIRY_S = 240
_TIMEOUT_S = 10
_RETRY_S = 5


class EntraTokens:
    """Keeps one access token, and renews it shortly before it expires."""

    def __init__(self) -> None:
        self._credential = WorkloadIdentityCredential()
        self._token = AccessToken("", 0)
        self._renew_at = 0.0
        self._renewing = asyncio.Lock()

    async def token(self) -> str:
        """Return a valid token. One that has not expired is used while the next is fetched, or cannot be."""
        can_skip_renewal = self._renewing.locked() and not self._has_expired()
        if self._is_renewal_due() and not can_skip_renewal:
            async with self._renewing:
                if self._is_renewal_due():  # Another caller may have renewed it meanwhile.
                    await self._renew()
        if self._has_expired():
            error = ApiError("upstream_error", "The gateway has no token for its own account.")
            raise error.because("Entra gave the gateway no token")
        return self._token.token

    async def aclose(self) -> None:
        """Close the connections to Entra."""
        await self._credential.close()

    def _is_renewal_due(self) -> bool:
        return time.time() >= self._renew_at

    def _has_expired(self) -> bool:
        return time.time() >= self._token.expires_on

    async def _renew(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                self._token = await self._credential.get_token(_SCOPE)
        except (AzureError, OSError) as error:
            log.error("Entra gave no token", extra=fields(reason=type(error).__name__))
        self._renew_at = max(time.time() + _RETRY_S, self._token.expires_on - _RENEW_BEFORE_EXPIRY_S)
