"""Stand-ins for Bedrock and Vertex AI, each with one cache for all. The clouds' official clients can call them."""

import base64
import json
import re
import struct
import zlib
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from aiohttp import web
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.deployment import UPSTREAM_KEY
from tests.support.provider import Provider
from tests.support.standin import PROBE_HEADER, open_stream

CLAUDE_ON_BEDROCK = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
CLAUDE_ON_VERTEX = "claude-sonnet-4-5@20250929"
AWS_KEYS = {"AKIDFORTESTS": "secret-of-the-user", "ASIDFORTESTS": "secret-of-the-role"}
REGION = "eu-central-1"
LOCATION = "/v1/projects/acme-prod/locations/europe-west1"
FRAMES = "application/vnd.amazon.eventstream"

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/[\w-]+/[\w-]+/\w+, SignedHeaders=(\S+), Signature=(\w+)"
)
_KNOWN_BETAS = (
    "context-management-2025-06-27",
    "interleaved-thinking-2025-05-14",
    "effort-2025-11-24",
    "token-counting-2024-11-01",
)


def frame(payload, **headers):
    """One message of AWS's event stream. A header's name is given with `_` for `-`, and without its colon."""
    encoded = b""
    for name, value in headers.items():
        name = ":" + name.replace("_", "-")
        encoded += struct.pack(f"!B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
    prelude = struct.pack("!II", 16 + len(encoded) + len(payload), len(encoded))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + encoded + payload
    return message + struct.pack("!I", zlib.crc32(message))


def chunk_frame(event):
    payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode(), "p": "abcdefgh"}
    return frame(
        json.dumps(payload).encode(), message_type="event", event_type="chunk", content_type="application/json"
    )


def exception_frame(name, message):
    return frame(json.dumps({"message": message}).encode(), message_type="exception", exception_type=name)


def aws_error(name, status, message):
    return web.json_response({"message": message}, status=status, headers={"x-amzn-errortype": f"{name}:http://aws/"})


def assumed_role():
    """What AWS's token service answers for a web identity."""
    role = {
        "AccessKeyId": "ASIDFORTESTS",
        "SecretAccessKey": AWS_KEYS["ASIDFORTESTS"],
        "SessionToken": "session",
        "Expiration": (datetime.now(UTC) + timedelta(hours=1)).isoformat(),
    }
    members = "".join(f"<{key}>{value}</{key}>" for key, value in role.items())
    result = f"<AssumeRoleWithWebIdentityResult><Credentials>{members}</Credentials></AssumeRoleWithWebIdentityResult>"
    return f"<AssumeRoleWithWebIdentityResponse>{result}</AssumeRoleWithWebIdentityResponse>".encode()


def events_in(named_events):
    return [json.loads(event.partition(b"data: ")[2]) for event in named_events]


class Bedrock(Provider):
    """It checks each signature by signing again, and puts counts and times wherever Bedrock does."""

    service = "bedrock"
    counts = True

    def __init__(self):
        super().__init__()
        self.betas = _KNOWN_BETAS

    async def _serve_api(self, request, body):
        if not await self._is_signed(request):
            return aws_error("AccessDeniedException", 403, "The signature does not match.")
        if request.path.startswith(("/openai/v1/", "/anthropic/v1/")):
            return await super()._serve_api(request, body)
        _, _, model, action = request.raw_path.split("/")
        if action == "count-tokens":
            body = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
        if problem := self._problem_with(body, action):
            return aws_error("ValidationException", 400, problem)
        if action == "count-tokens":
            prompt = {key: body[key] for key in ("system", "messages", "tools") if key in body}
            return web.json_response(
                {"inputTokens": self.answer_to("/messages/count_tokens", prompt)[0]["input_tokens"]}
            )

        body = {key: value for key, value in body.items() if not key.startswith("anthropic_")}
        whole, events = self.answer_to("/messages", body | {"model": unquote(model)}, PROBE_HEADER in request.headers)
        if isinstance(whole, web.Response):
            return aws_error("ValidationException", 400, json.loads(whole.text)["error"]["message"])
        cached = whole["usage"].get("cache_read_input_tokens", 0)
        if action == "invoke":
            timings = {"cache-read-input-token-count": cached, "invocation-latency": 4711}
            return web.json_response(whole, headers={f"x-amzn-bedrock-{key}": str(n) for key, n in timings.items()})
        events = events_in(events)
        events[-1]["amazon-bedrock-invocationMetrics"] = {"cacheReadInputTokenCount": cached, "firstByteLatency": 4711}
        return await open_stream(request, *map(chunk_frame, events), headers={"content-type": FRAMES})

    def _problem_with(self, body, action):
        if "model" in body or "stream" in body:
            return "Extra inputs are not permitted"
        if body.get("anthropic_version") not in ("bedrock-2023-05-31", "2026-10-21"):
            return "anthropic_version: invalid"
        if self.betas is not None and not set(body.get("anthropic_beta", ())) <= set(self.betas):
            return "invalid beta flag"
        if body.get("max_tokens", 0) <= body.get("thinking", {}).get("budget_tokens", 0):
            return "max_tokens must be greater than thinking.budget_tokens"
        if action == "count-tokens" and not self.counts:
            return "The provided model doesn't support counting tokens."
        return None

    async def _is_signed(self, request):
        authorization = request.headers.get("authorization", "")
        signed = _AUTHORIZATION.fullmatch(authorization)
        if signed is None:
            return authorization == f"Bearer {UPSTREAM_KEY}"
        key_id, names, signature = signed.groups()
        headers = {name: request.headers[name] for name in names.split(";")}
        again = AWSRequest(request.method, f"http://{request.host}{request.raw_path}", headers, await request.read())
        again.context["timestamp"] = request.headers["x-amz-date"]
        auth = SigV4Auth(Credentials(key_id, AWS_KEYS.get(key_id, "")), self.service, REGION)
        return auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again) == signature


class Vertex(Provider):
    """It serves Claude below its publisher, and Gemini on the OpenAI-compatible endpoint."""

    def __init__(self):
        super().__init__()
        self.url = self.root + LOCATION
        self.tokens = {UPSTREAM_KEY}

    async def _serve_api(self, request, body):
        if request.headers.get("authorization", "").removeprefix("Bearer ") not in self.tokens:
            return google_error(401, "UNAUTHENTICATED", "Request had invalid authentication credentials.")
        if request.path == f"{LOCATION}/endpoints/openapi/chat/completions" and body["model"].startswith("google/"):
            return await super()._serve_api(request, body)
        model, _, verb = request.path.removeprefix(f"{LOCATION}/publishers/anthropic/models/").partition(":")
        is_count = model == "count-tokens"
        is_right = (
            body.get("anthropic_version") in ("vertex-2023-10-16", "2026-10-21")
            and ("model" in body) == is_count
            and verb == ("streamRawPredict" if body.get("stream") else "rawPredict")
        )
        if not is_right or "/" in model:
            return google_error(404, "NOT_FOUND", f"Publisher Model `{LOCATION[4:]}/models/{model}` was not found.")
        body = {"model": model} | {key: value for key, value in body.items() if key != "anthropic_version"}
        path = "/messages/count_tokens" if is_count else "/messages"
        whole, events = self.answer_to(path, body, PROBE_HEADER in request.headers)
        if isinstance(whole, web.Response):
            return whole
        return await open_stream(request, *events) if body.get("stream") else web.json_response(whole)


def google_error(code, status, message):
    return web.json_response([{"error": {"code": code, "message": message, "status": status}}], status=code)
