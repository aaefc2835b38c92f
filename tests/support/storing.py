"""A stand-in for one OpenAI, Azure or Anthropic account with files and batches. Its key reaches them all."""

import itertools
import json
import re
import time

from aiohttp import web

from tests.support.deployment import UPSTREAM_KEY
from tests.support.provider import Provider, refusal

_ROUTE = re.compile(r"(?:/openai)?(?:/v1)?(?:/messages)?/(files|batches)(?:/([^/]+))?(?:/(\w+))?")


class Storing(Provider):
    """A batch stays in progress until `finish`. Its results come last first, as if the last had finished first."""

    def __init__(self):
        super().__init__()
        self.files = {}  # by id: its object, with `data` and `form`
        self.batches = {}  # by id: its object, with `requests`
        self.calls = []  # the method and the path of each call about them
        self.failing = {}  # by the end of a path: a status and a body
        self.alter = lambda line: line  # each result
        self._ids = (f"{number:04}AbCdEfGhIjKlMnOpQrSt" for number in itertools.count())

    def finish(self):
        for batch in self.batches.values():
            if batch["status"] in ("in_progress", "cancelling"):
                self._run(batch)

    async def _handle(self, request):
        route = _ROUTE.fullmatch(request.path)
        if route is None:
            return await super()._handle(request)
        self.calls.append((request.method, request.path_qs))
        if not any(UPSTREAM_KEY in request.headers.get(name, "") for name in ("authorization", "api-key", "x-api-key")):
            return refusal("No key.", 401)
        for ending, (status, body) in self.failing.items():
            if request.path.endswith(ending):
                return web.json_response(body, status=status)
        collection, name, action = route.groups()
        objects = self.files if collection == "files" else self.batches
        if name is None:
            assert request.method == "POST", "a provider's list shows everyone's"
            return await (self._upload(request) if collection == "files" else self._create(request))
        if name not in objects:
            return refusal(f"No such object: {name}", 404)
        if action in ("content", "results"):
            return web.Response(body=objects[name]["data"])
        if action == "cancel":
            objects[name]["status"] = "cancelling"
        if request.method == "DELETE":
            return web.json_response({"id": objects.pop(name)["id"], "deleted": True})
        return self._show(objects[name], request)

    async def _upload(self, request):
        form = {}
        async for part in await request.multipart():
            data = bytearray()
            while piece := await part.read_chunk(2**20):
                data += piece
            form[part.name] = (part.filename, bytes(data)) if part.filename else data.decode()
        name, data = form.pop("file")
        return self._show(self.add_file(data, filename=name, form=form), request)

    def add_file(self, data, **more):
        file = {"id": f"file-{next(self._ids)}", "data": data, "bytes": len(data), "size_bytes": len(data), **more}
        self.files[file["id"]] = file
        return file

    async def _create(self, request):
        body = await request.json()
        batch = {"id": f"batch_{next(self._ids)}", "status": "in_progress", "given": body}
        if "requests" in body:
            batch["requests"] = [{**each, "url": "/messages", "body": each["params"]} for each in body["requests"]]
        else:
            batch["requests"] = list(map(json.loads, self.files[body["input_file_id"]]["data"].splitlines()))
            assert {line["url"] for line in batch["requests"]} == {body["endpoint"]}
        batch["request_counts"] = {"total": len(batch["requests"]), "completed": 1, "failed": 0}
        self.batches[batch["id"]] = batch
        return self._show(batch, request)

    def _run(self, batch):
        is_anthropic = "requests" in batch["given"]
        was_cancelled = batch["status"] == "cancelling"
        good, bad = [], []
        for line in batch["requests"]:
            whole, _ = self.answer_to(line["url"].removeprefix("/v1"), line["body"])
            failed = isinstance(whole, web.Response)
            body = json.loads(whole.text) if failed else whole
            if is_anthropic:
                outcome = {"type": "errored", "error": body} if failed else {"type": "succeeded", "message": body}
                result = {"result": {"type": "canceled"} if was_cancelled else outcome}
            elif was_cancelled:
                result = {"response": None, "error": {"code": "batch_cancelled", "message": "It was cancelled."}}
            else:
                result = {"response": {"status_code": 400 if failed else 200, "request_id": "req_up", "body": body}}
            result = self.alter({"id": "batch_req_up", "custom_id": line["custom_id"], **result})
            (bad if failed or was_cancelled else good).insert(0, json.dumps(result).encode() + b"\n")
        batch |= {"completed_at": time.time(), "usage": {"input_tokens_details": {"cached_tokens": 4711}}}
        if is_anthropic:
            counts = {"succeeded": len(good), "canceled" if was_cancelled else "errored": len(bad)}
            results_url = f"{self.url}/messages/batches/{batch['id']}/results"
            batch |= {"data": b"".join(good + bad), "results_url": results_url}
        else:
            counts = {"completed": len(good), "failed": len(bad)}
            for key, lines in (("output_file_id", good), ("error_file_id", bad)):
                batch[key] = self.add_file(b"".join(lines))["id"] if lines else None
        batch |= {"request_counts": counts, "status": "cancelled" if was_cancelled else "completed"}

    def _show(self, stored, request):
        shown = {key: value for key, value in stored.items() if key not in ("data", "requests", "given", "form")}
        if "/messages/" in request.path:
            names = {"cancelling": "canceling", "completed": "ended", "cancelled": "ended"}
            status = shown.pop("status")
            shown["processing_status"] = names.get(status, status)
        return web.json_response(shown)
