"""The settings by which the gateway reaches a server on a corporate network, and the TLS of its own ports."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cachewall.config.problems import quoted
from cachewall.config.values import split_url

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]{1,128}", re.ASCII)
# These frame a message, or are the gateway's own.
_RESERVED_HEADERS = frozenset(
    """host content-length content-type content-encoding transfer-encoding connection keep-alive upgrade te trailer
    expect proxy-authorization x-cachewall-owner""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class NamedFile:
    """A file that a setting names, with its text. So a change to the file is a change to the setting."""

    path: Path
    text: str = field(repr=False)


@dataclass(frozen=True)
class HeaderValue:
    """The value of a fixed header. It is a secret if it came from a variable or a file."""

    value: str = field(repr=False)
    is_secret: bool = False

    def __post_init__(self) -> None:
        if not (self.value.isascii() and self.value.isprintable()):
            raise ValueError("a header's value must be one line of ASCII")


@dataclass(frozen=True)
class ProxyUrl:
    """A proxy's URL, wrapped so that no `repr` shows a password in it. It is empty for a direct connection."""

    value: str = field(repr=False)


DIRECT = ProxyUrl("")


def parse_proxy(text: str) -> ProxyUrl:
    """Parse a proxy's URL, or `none`. The error does not repeat it."""
    if text.lower() in ("none", "direct", "off", "false"):
        return DIRECT
    if "://" not in text:
        text = f"http://{text}"
    parts = split_url(text, schemes=("http", "https"))
    if parts is None or parts.path.strip("/") or parts.query or parts.fragment or re.search(r"[\s,]", text):
        raise ValueError("expected `none`, or http(s)://[USER:PASSWORD@]HOST[:PORT] with the password percent-encoded")
    return ProxyUrl(text)


@dataclass(frozen=True)
class ClientTls:
    """The authorities to trust in place of the system's, and a certificate to show."""

    ca: NamedFile | None = None
    cert: NamedFile | None = None
    key: NamedFile | None = None  # if the certificate's own file does not have it

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise ValueError("key needs cert")
        self.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    def load_into(self, context: ssl.SSLContext) -> None:
        """Add the authorities and the certificate to a context. Raises `ValueError`."""
        if self.ca:
            try:  # A bundle's comments may be in any script, and OpenSSL takes only ASCII.
                context.load_verify_locations(cadata=self.ca.text.encode("ascii", "ignore").decode() or " ")
            except ssl.SSLError:
                raise ValueError(f"the file {self.ca.path} holds no certificate in PEM form") from None
        if self.cert:
            _load_certificate(context, self.cert, self.key)


@dataclass(frozen=True)
class ServerTls:
    """The certificate of the gateway's own ports."""

    cert: NamedFile
    key: NamedFile | None = None  # if the certificate's own file does not have it

    def __post_init__(self) -> None:
        self.new_context()

    def new_context(self) -> ssl.SSLContext:
        """Return a context that shows this certificate. Raises `ValueError`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        _load_certificate(context, self.cert, self.key)
        return context


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """How to reach a server. An upstream, an issuer and the webhook each have these keys."""

    headers: Mapping[str, HeaderValue] = field(default_factory=dict, hash=False)
    tls: ClientTls | None = None
    proxy: ProxyUrl | None = None  # None goes by HTTPS_PROXY and NO_PROXY

    def __post_init__(self) -> None:
        for name in self.headers:
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError(f"headers: {quoted(name)} is not the name of a header")
            if name.lower() in _RESERVED_HEADERS:
                raise ValueError(f"headers: the gateway sets {name} itself")
        if len(self.fixed_headers()) < len(self.headers):
            raise ValueError("headers has one name twice; names do not differ by case")

    def fixed_headers(self) -> dict[str, str]:
        """Return the headers as they are sent."""
        return {name.lower(): header.value for name, header in self.headers.items()}


def _load_certificate(context: ssl.SSLContext, cert: NamedFile, key: NamedFile | None) -> None:
    key = key or cert
    if "ENCRYPTED" in key.text:
        raise ValueError(f"the key in {key.path} has a passphrase; give one that has none")
    try:
        context.load_cert_chain(cert.path, key.path, password="")
    except OSError as error:
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            raise ValueError(f"the key in {key.path} is not that of the certificate in {cert.path}") from None
        raise ValueError(
            f"{cert.path} must hold a certificate and {key.path} its key, in PEM form and saved as ASCII or UTF-8"
        ) from None
