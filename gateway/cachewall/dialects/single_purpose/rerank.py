"""Reranking, as Cohere, Jina and the engines have it: what a request may hold, and how its reply is rebuilt."""

from typing import Any

import msgspec

from cachewall.dialects.decoding import convert, decode, decode_object
from cachewall.dialects.events import WholeReply
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    HINT,
    INTEGER,
    OPAQUE,
    TEXT,
    array_of,
    by_json_type,
    fields_of,
    object_of,
)
from cachewall.dialects.single_purpose.base import SinglePurpose, SinglePurposeBuilder
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.dialects.usage import Units
from cachewall_wire.errors import invalid
from cachewall_wire.long_job import checkpoint

_MAX_DOCUMENTS = 10_000
_MAX_REPEATED_CHARACTERS = 8 * 2**20  # of the query, which the model reads once for each document

_DOCUMENT = by_json_type({str: TEXT, dict: object_of({"text": TEXT}, required=["text"])})
_LIST_DECODER = msgspec.json.Decoder(list[Any])


class _Result(msgspec.Struct):
    index: int
    relevance_score: float | None = None
    score: float | None = None  # SGLang's name
    document: Any = None


class RerankBuilder(SinglePurposeBuilder):
    """Rebuilds a ranking. SGLang's bare list gets the form that the others have."""

    def whole(self, body: bytes) -> WholeReply:
        is_bare_list = body[:64].lstrip().startswith(b"[")
        reply = {"results": decode(_LIST_DECODER, body)} if is_bare_list else decode_object(body)
        results = convert(reply.get("results", reply.get("data")), list[_Result])
        rebuilt: Json = {
            "id": f"rerank-{self.context.id}",
            "model": self.context.model,
            "results": [self._rebuild_result(result) for result in results],
        }
        if tokens := self._take_tokens(reply.get("usage")):
            rebuilt["usage"] = {"prompt_tokens": tokens["input_tokens"], "total_tokens": tokens["total_tokens"]}
        search_units = object_at(object_at(reply, "meta"), "billed_units").get("search_units")
        if isinstance(search_units, int | float):
            rebuilt["meta"] = {"billed_units": {"search_units": search_units}}
        return WholeReply(rebuilt)

    def _rebuild_result(self, result: _Result) -> Json:
        checkpoint()
        score = result.score if result.relevance_score is None else result.relevance_score
        if score is None:
            raise malformed_reply()
        rebuilt: Json = {"index": result.index, "relevance_score": score}
        if result.document is not None:
            rebuilt["document"] = _DOCUMENT(result.document, self._visitor)
        return rebuilt


class Rerank(SinglePurpose):
    """The dialect of `/v1/rerank`. The query with each document is one prompt."""

    name = operation = work = "rerank"
    path = "/rerank"
    required = ("model", "query", "documents")
    builder = RerankBuilder
    is_counted = True
    optional = frozenset(["user"])
    request_fields = {
        "model": OPAQUE,
        "documents": array_of(_DOCUMENT, non_empty=True),
        "user": HINT,
        **fields_of(TEXT, "query instruction instruct"),
        **fields_of(INTEGER, "top_n top_k max_tokens_per_doc max_chunks_per_doc"),
        **fields_of(BOOLEAN, "return_documents use_activation"),
    }

    def check(self, request: Json) -> None:
        count = len(request["documents"])
        if count > _MAX_DOCUMENTS:
            raise invalid(f"`documents` may have at most {_MAX_DOCUMENTS} entries.", "documents")
        if count * len(_opening_of(request)) > _MAX_REPEATED_CHARACTERS:
            raise invalid("`query` is too long to be read with so many documents.", "query")

    def prompts(self, request: Json) -> list[str | list[int]]:
        opening = _opening_of(request)
        return [opening + (each if isinstance(each, str) else each["text"]) for each in request["documents"]]

    def units(self, request: Json) -> Units:
        return Units(documents=len(request["documents"]))


def _opening_of(request: Json) -> str:
    """Return the text that the model reads ahead of each document."""
    return "".join(f"{request[key]}\n" for key in ("instruction", "instruct", "query") if request.get(key))
