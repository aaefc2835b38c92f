"""Access tokens for Azure OpenAI, from the pod's Entra workload identity."""

from azure.identity.aio import WorkloadIdentityCredential

from cachewall.upstreams.clouds.credentials import BearerToken, Credential

_SCOPE = "https://cognitiveservices.azure.com/.default"


class EntraSource:
    """Gets tokens with Azure's library."""

    name = "Entra"

    def __init__(self) -> None:
        self._credential = WorkloadIdentityCredential()

    async def fetch(self) -> Credential:
        """Get a token."""
        token = await self._credential.get_token(_SCOPE)
        return Credential(BearerToken(token.token), token.expires_on)

    async def aclose(self) -> None:
        """Close the connections to Entra."""
        await self._credential.close()
