"""Rebuilding the replies of the Responses API's side routes: compaction, counting, and stored responses."""

from cachewall.dialects.counting import CountBuilder
from cachewall.dialects.decoding import decode_object
from cachewall.dialects.events import WholeReply
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.rebuilders import BOOLEAN, ITEM_ID, array_of, object_of
from cachewall.dialects.responses.items import rebuild_item
from cachewall.dialects.responses.reply import ECHOED_SETTINGS, ResponseBuilder

_ITEM_PAGE = object_of({"data": array_of(rebuild_item), "first_id": ITEM_ID, "last_id": ITEM_ID, "has_more": BOOLEAN})


class InputTokensBuilder(CountBuilder):
    """Rebuilds the count of a request's input tokens."""

    fixed_fields = {"object": "response.input_tokens"}


class CompactionBuilder(ResponseBuilder):
    """Rebuilds a compacted conversation, which is a response with fewer fields."""

    def whole(self, body: bytes) -> WholeReply:
        response = self._rebuild_response(decode_object(body))
        compaction = {key: response[key] for key in ("id", "created_at", "output", "usage")}
        compaction["object"] = "response.compaction"
        return WholeReply(compaction)


class StoredResponseBuilder(ResponseBuilder):
    """Rebuilds a stored response, a page of its input items, or the answer to its deletion.

    Its `request` is the response's sealed `id` and the URL's query.
    """

    def whole(self, body: bytes) -> WholeReply:
        reply = decode_object(body or b'{"deleted":true}')
        if "deleted" in reply:
            return WholeReply({"id": self.request["id"], "object": "response", "deleted": reply["deleted"] is True})
        if reply.get("object") == "list":
            return WholeReply({"object": "list", **_ITEM_PAGE(reply, self._visitor)})
        response = self._rebuild_response(reply)
        if reply.get("error"):
            response["error"] = {"code": "server_error", "message": "The response failed."}
        return WholeReply(response)

    def _echoed_settings(self, response: Json) -> Json:
        """Return the upstream's settings without what was planted in them, since the tenant's request is not kept."""
        upstream_settings = {key: value for key, value in response.items() if value is not None}
        if not isinstance(upstream_settings.get("instructions"), str):
            upstream_settings.pop("instructions", None)
        settings: Json = ECHOED_SETTINGS(upstream_settings, self._visitor)

        # The scanner has removed the marker. A text that is empty now was not there in the tenant's request.
        output_format = object_at(object_at(settings, "text"), "format")
        for described in (*settings.get("tools", ()), output_format, object_at(output_format, "schema")):
            if described.get("description") == "":
                del described["description"]
        if not settings.get("instructions"):
            settings["instructions"] = None
        return settings
