"""Reads where a LiteLLM model is on Bedrock or Vertex AI, and how it signs in there."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cachewall.dialects.json_values import Json
from cachewall.importers.entries import Entry

Parameters = Callable[[str], Entry]  # finds one of a model's parameters by its name

_BEDROCK_ROUTE = re.compile(r"^(converse|invoke)/")
_BEDROCK_MODELS = re.compile(r"anthropic\.|openai\.")
_HOST_LABEL = re.compile(r"[a-z0-9-]+")
_AWS_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


class CloudModel(NamedTuple):
    """A model on a cloud."""

    name: str
    url: str  # unless the configuration has `api_base`
    sign_in: Json  # the settings of its upstream
    advice: str = ""  # on a way to sign in that had to be guessed


def read_bedrock(name: str, parameter: Parameters) -> CloudModel:
    """Read a model on Bedrock. Raises `ValueError` if it cannot be carried over."""
    if not _BEDROCK_MODELS.search(name):
        raise ValueError("on Bedrock, only Claude and OpenAI's models are imported, since cachewall has no Converse")
    if parameter("aws_role_name") and not parameter("aws_web_identity_token"):
        raise ValueError("cachewall assumes a role only by web identity or through a profile; name one with `aws`")
    region = _label(parameter("aws_region_name"), "AWS_REGION_NAME", "AWS_REGION")
    url = parameter("aws_bedrock_runtime_endpoint").take(str) or f"https://bedrock-runtime.{region}.amazonaws.com"
    model = CloudModel(_BEDROCK_ROUTE.sub("", name), url, {})
    if parameter("api_key"):
        return model

    source: str | dict[str, str] = "environment"
    advice = ""
    if profile := parameter("aws_profile_name").take(str):
        source = {"profile": profile}
    elif parameter("aws_web_identity_token"):
        source = "web_identity"
        parameter("aws_web_identity_token").leave("set AWS_WEB_IDENTITY_TOKEN_FILE for the gateway")
        parameter("aws_role_name").leave("set AWS_ROLE_ARN for the gateway")
    elif not parameter("aws_access_key_id"):
        advice = "signs in with AWS's keys in the environment; for a role or a profile, change the upstream's `aws`"
    for key in _AWS_KEYS:
        if parameter(key).variable == key.upper() and source == "environment":
            parameter(key).carry()
        else:
            parameter(key).leave(f"cachewall reads it from the variable {key.upper()}")
    return model._replace(sign_in={"aws": source, "region": region}, advice=advice)


def read_vertex(name: str, parameter: Parameters) -> CloudModel:
    """Read a model on Vertex AI. Raises `ValueError` if it cannot be carried over."""
    project = _label(parameter("vertex_project"), "VERTEXAI_PROJECT")
    location = _label(parameter("vertex_location"), "VERTEXAI_LOCATION")
    host = "aiplatform.googleapis.com" if location == "global" else f"{location}-aiplatform.googleapis.com"
    url = f"https://{host}/v1/projects/{project}/locations/{location}"

    credentials = parameter("vertex_credentials")
    path = credentials.resolved() or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "")
    if path.startswith("{"):
        raise ValueError("its `vertex_credentials` must be the path of a file; save them to one")
    credentials.carry()
    if path:
        return CloudModel(name, url, {"google": {"file": str(Path(path).absolute())}})
    advice = "signs in as the machine or pod that it runs on; for a file, change the upstream's `google`"
    return CloudModel(name, url, {"google": "metadata"}, advice)


READERS = {"bedrock": read_bedrock, "vertex": read_vertex}


def _label(entry: Entry, *variables: str) -> str:
    """Return a part of a cloud's address, from the parameter or else from the first variable that is set."""
    from_variables = (entry.file.variables.get(name) or os.environ.get(name) for name in variables)
    text = entry.resolved() or next(filter(None, from_variables), "")
    if not _HOST_LABEL.fullmatch(text):
        raise ValueError(f"it needs `{entry.keys[-1]}`, in small letters, digits and dashes")
    entry.carry()
    return text
