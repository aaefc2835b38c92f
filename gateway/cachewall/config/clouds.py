"""The settings by which the gateway signs in to AWS and to Google Cloud.

Each names one source of credentials. The libraries' own search through all sources is never used, since it could find
another account than the operator meant.
"""

import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal
from urllib.parse import urlsplit

import msgspec

from cachewall.config.network import NamedFile
from cachewall.config.problems import quoted

_REGION = re.compile(r"[a-z]{2,4}(-[a-z]+)+-\d+", re.ASCII)
_GOOGLE_FILE_TYPES = ("service_account", "external_account", "authorized_user")


def _parse_region(text: str) -> str:
    if not _REGION.fullmatch(text.lower()):
        raise ValueError(f"{quoted(text)} is not a region such as us-east-1")
    return text.lower()


Region = Annotated[str, _parse_region]


def region_in(url: str) -> str | None:
    """Return the AWS region that a URL's host names, if it names one."""
    labels = (urlsplit(url).hostname or "").split(".")
    return next((label for label in reversed(labels) if _REGION.fullmatch(label)), None)


@dataclass(frozen=True)
class AwsIdentity:
    """Where the credentials for Bedrock come from."""

    SHORTHAND: ClassVar[str] = "source"

    source: Literal["environment", "web_identity", "container", "instance", "profile"] = "profile"
    profile: str | None = None  # in AWS's own configuration files

    def __post_init__(self) -> None:
        if (self.source == "profile") != (self.profile is not None):
            raise ValueError("give environment, web_identity, container, instance or {profile: NAME}")


@dataclass(frozen=True)
class GoogleIdentity:
    """Where the credentials for Vertex AI come from."""

    SHORTHAND: ClassVar[str] = "source"

    source: Literal["metadata", "file"] = "file"
    file: NamedFile | None = None

    def __post_init__(self) -> None:
        if (self.source == "file") != (self.file is not None):
            raise ValueError("give metadata or {file: PATH}")
        if self.file and self.file_content().get("type") not in _GOOGLE_FILE_TYPES:
            raise ValueError(f"the file {self.file.path} must be JSON whose type is {' or '.join(_GOOGLE_FILE_TYPES)}")

    def file_content(self) -> dict[str, object]:
        """Return the file's JSON object, which is empty if it has none."""
        try:
            return msgspec.json.decode(self.file.text if self.file else "", type=dict[str, object])
        except msgspec.DecodeError:
            return {}
