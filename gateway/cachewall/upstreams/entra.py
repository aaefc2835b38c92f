"""Tokens for Azure OpenAI, from the pod's Entra workload identity."""

import asyncio
import time

from azure.core.credentials import AccessToken
from azure.core.exceptions import AzureError
from azure.identity.aio import WorkloadIdentityCredential

from cachewall.telemetry.logs import fields, log
from cachewall_wire.errors import ApiError

_SCOPE = "https://cognitiveservices.azure.com/.default"
_RENEW_BEFORE_S = 240
_TIMEOUT_S = 10
_RETRY_S = 5


class EntraTokens:
    def __init__(self) -> None:
        self._credential = WorkloadIdentityCredential()
        self._token = AccessToken("", 0)
        self._renew_at = 0.0
        self._renewing = asyncio.Lock()

    async def token(self) -> str:
        """A token that has not expired is used while the next is fetched, or cannot be."""
        if time.time() >= self._renew_at and not (self._renewing.locked() and time.time() < self._token.expires_on):
            async with self._renewing:
                if time.time() >= self._renew_at:
                    await self._renew()
        if time.time() >= self._token.expires_on:
            raise ApiError("upstream_error", "The gateway has no token for its own account.")
        return self._token.token

    async def aclose(self) -> None:
        await self._credential.close()

    async def _renew(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                self._token = await self._credential.get_token(_SCOPE)
        except (AzureError, OSError) as error:
            log.error("Entra gave no token", extra=fields(reason=type(error).__name__))
        self._renew_at = max(time.time() + _RETRY_S, self._token.expires_on - _RENEW_BEFORE_S)
