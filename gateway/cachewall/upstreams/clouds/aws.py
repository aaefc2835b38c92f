"""Credentials for Bedrock from the one source that the operator names, and Signature Version 4, by botocore."""

import time
from typing import Any

from botocore import credentials as providers
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import NoCredentialsError
from botocore.session import Session

from cachewall.config.clouds import AwsIdentity, region_in
from cachewall.config.network import DIRECT, ProxyUrl
from cachewall.config.settings import Upstream
from cachewall.upstreams.clouds.bedrock import is_mantle
from cachewall.upstreams.clouds.credentials import Credential
from cachewall.upstreams.http_call import AddressedCall
from cachewall.upstreams.transport import destination_of
from cachewall_wire.job_thread import JobThread

_VALID_S = 300  # botocore renews what has less than ten minutes left, and raises if it cannot.
_TIMEOUT_S = 4


class _AwsSigner:
    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials

    def sign(self, call: AddressedCall, upstream: Upstream) -> dict[str, str]:
        destination = destination_of(call.endpoint, call.path)
        url = f"https://{destination.host_header}{destination.target}"
        # No other header is signed, since a proxy on the way may change it.
        headers = {"host": destination.host_header, "content-type": "application/json"}
        request = AWSRequest(call.method, url, headers, call.body or b"")
        service = "bedrock-mantle" if is_mantle(call.endpoint) else "bedrock"
        SigV4Auth(self._credentials, service, upstream.region or region_in(url)).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items() if name != "host"}


class AwsSource:
    """Gets credentials with botocore, which blocks, on a thread of its own."""

    name = "AWS"

    def __init__(self, identity: AwsIdentity, upstream: Upstream) -> None:
        self._identity = identity
        self._thread = JobThread("aws")
        self._credentials: Any = None  # Temporary ones renew themselves when they are read.
        self._client_settings = Config(
            region_name=upstream.region or region_in(upstream.urls[0].url),
            connect_timeout=_TIMEOUT_S,
            read_timeout=_TIMEOUT_S,
            retries={"total_max_attempts": 1},
            proxies=_botocore_proxies(upstream.proxy),
        )

    async def fetch(self) -> Credential:
        """Get credentials."""
        return await self._thread.run(self._fetch)

    async def aclose(self) -> None:
        """Do nothing, since botocore closes its connections when they are dropped."""

    def _fetch(self) -> Credential:
        if not isinstance(self._credentials, providers.RefreshableCredentials):  # A file may have new ones.
            self._credentials = self._load()
        if self._credentials is None:
            raise NoCredentialsError
        return Credential(_AwsSigner(self._credentials.get_frozen_credentials()), time.time() + _VALID_S)

    def _load(self) -> Any:
        """Return the credentials of the configured source, or None if it has none. No other source stands in."""
        source = self._identity.source
        if source == "environment":
            return providers.EnvProvider().load()
        if source == "container":
            return providers.ContainerProvider().load()
        session = Session(profile=self._identity.profile)
        session.set_default_client_config(self._client_settings)
        if source == "web_identity":
            return providers.AssumeRoleWithWebIdentityProvider(dict, session.create_client, profile_name="").load()
        resolver = session.get_component("credential_provider")
        if source == "instance":
            return resolver.get_provider("iam-role").load()
        for ambient_source in ("container-role", "iam-role"):  # A profile that wants one of these names it itself.
            resolver.remove(ambient_source)
        return resolver.load_credentials()


def _botocore_proxies(proxy: ProxyUrl | None) -> dict[str, str] | None:
    """Return botocore's setting for a proxy. None goes by the environment, and an empty one connects directly."""
    if proxy is None:
        return None
    if proxy == DIRECT:
        return {}
    return {"http": proxy.value, "https": proxy.value}
