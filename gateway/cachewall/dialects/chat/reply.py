"""Rebuilding a chat reply: whole, streamed, or assembled from a stream."""

from collections.abc import Hashable
from functools import cached_property, partial
from itertools import chain
from typing import Any

import msgspec

from cachewall.dialects.chat import fragments
from cachewall.dialects.chat.assembly import assemble_message
from cachewall.dialects.chat.fragments import Piece, Run, Wrap, field_wrap, in_object
from cachewall.dialects.chat.parts import EXTRA_CONTENT, PROXY_FIELDS, content_parts, model_fields
from cachewall.dialects.chat.structs import TOP_LEVEL_TEXTS, ChunkChoice, Delta, Message, WholeChoice, only_arguments
from cachewall.dialects.chat.tool_calls import Call, ToolCalls
from cachewall.dialects.choices.reply import ChoicesBuilder, finish_reason_of, join_logprobs
from cachewall.dialects.choices.structs import Choice, UpstreamReply
from cachewall.dialects.json_values import Json, object_at, strings_in
from cachewall.dialects.rebuilders import free_json
from cachewall.dialects.replies import ReplyContext
from cachewall_wire.long_job import checkpoint

_CONTENT_PARTS = content_parts(is_reply=True)
_MODEL_FIELDS = model_fields(is_reply=True)
_CALL_FIELDS = {"extra_content": EXTRA_CONTENT, "provider_specific_fields": PROXY_FIELDS}
_BLOCK_LISTS = ("reasoning_details", "thinking_blocks")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text", *_BLOCK_LISTS)
_WHOLE_OUTPUTS = frozenset(["annotations", "images", "executed_tools", "extra_content", "reasoning_opaque"])
_AUDIO_LIFETIME_S = 3600


class ChatBuilder(ChoicesBuilder):
    """Rebuilds a chat completion, whose text may be content, reasoning, a refusal, a transcript or a tool's input.

    A message or a delta that has more than plain content is turned from a struct into a dictionary, and stays one.
    """

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    whole_decoder = msgspec.json.Decoder(UpstreamReply[WholeChoice])
    chunk_decoder = msgspec.json.Decoder(UpstreamReply[ChunkChoice])

    def __init__(self, request: Json, context: ReplyContext) -> None:
        super().__init__(request, context)
        self._calls: dict[tuple[int, str], ToolCalls] = {}  # by the choice's index and the delta's field
        self._wraps: dict[int, dict[Hashable, Wrap]] = {}  # for the channels of each choice's latest delta
        self._block_ids: dict[int, int] = {}  # a hash of the latest id in each choice's `reasoning_details`

    def _scan_whole(self, choice: WholeChoice) -> None:
        plain, content = choice.message, choice.message.content
        # A short cut for nearly all replies.
        has_only_content = plain == Message(role=plain.role, content=content, annotations=plain.annotations)
        if has_only_content and isinstance(content, str) and not plain.annotations:
            if content:
                self._count_output(content)
            plain.content = self.scanner.whole(content)
            return

        choice.message = message = self._rebuild(choice.message)
        texts = [(message, name) for name in TOP_LEVEL_TEXTS]
        texts.append((message.get("audio", {}), "transcript"))
        for body in _call_bodies(message):
            texts += [(body, "arguments"), (body, "input")]
        for holder, key in texts:
            checkpoint()
            if isinstance(holder.get(key), str) and holder[key]:
                self._count_output(holder[key])
                holder[key] = self.scanner.whole(holder[key])
        for piece in chain.from_iterable(self._runs_of_lists(choice.index, message)):
            if piece:
                self._count_output(piece.text)
        self._watch_lists(choice.index, message)
        self.has_first_token = True

    def _scan_chunk(self, choice: ChunkChoice) -> bool:
        plain = choice.delta
        if plain is None:
            plain = choice.delta = Delta()
        # Short cuts for nearly all chunks.
        content = plain.content
        if type(content) is str and plain == Delta(role=plain.role, content=content):
            if not content:
                return False
            plain.content = self._scan_text(choice.index, "content", content)
            return True
        if not content and (
            self._scan_plain_reasoning(choice.index, plain) or self._scan_plain_arguments(choice.index, plain)
        ):
            return True

        choice.delta = delta = self._rebuild(plain)
        runs = self._runs(choice.index, delta)
        if not runs:
            return bool(strings_in(delta.get("provider_specific_fields")))
        if not self.has_first_token:
            self.began_with_reasoning = _has_reasoning(delta)
            self.has_first_token = True
        if self.scanner.holding:
            self._release_others(choice.index, [run[0].channel for run in runs if run[0]])
        self._watch_lists(choice.index, delta)
        for run in runs:
            for piece in run:
                if piece and piece.text:
                    self._count_output(piece.text)
            fragments.scan_run(run, self.scanner)
        if self.scanner.holding:
            self._wraps[choice.index] = {run[-1].channel: run[-1].wrap for run in runs if run[-1]}
        return True

    def _scan_plain_reasoning(self, index: int, delta: Delta) -> bool:
        """Scan a delta that has nothing but one text of reasoning, and return whether it is such a one."""
        name = "reasoning" if delta.reasoning else "reasoning_content"
        text = getattr(delta, name)
        if not text or delta != Delta(role=delta.role, content=delta.content, **{name: text}):
            return False
        if not self.has_first_token:
            self.began_with_reasoning = True
        setattr(delta, name, self._scan_text(index, name, text))
        return True

    def _scan_plain_arguments(self, index: int, delta: Delta) -> bool:
        """Scan a delta that only continues the arguments of the latest call, and return whether it is such a one."""
        calls = self._calls.get((index, "tool_calls"))
        if calls is None or self.scanner.holding or (found := only_arguments(delta)) is None:
            return False
        call_index, function = found
        text = function.arguments
        if not text or not isinstance(text, str) or (call := calls.continue_latest(call_index, text)) is None:
            return False
        channel = (index, "tool_calls", call.number)
        self._count_output(text)
        function.arguments = text = self.scanner.feed(channel, text)
        if self.scanner.holding:
            self._wraps[index] = {channel: partial(_tool_call_delta, call_index, "function", "arguments")}
            if call.arguments.is_complete:
                function.arguments = fragments.with_held_text(text, channel, self.scanner)
        return True

    def _scan_text(self, index: int, name: str, text: str) -> str:
        """Scan the only text of a delta, which is one of its own fields."""
        channel = (index, name)
        if self.scanner.holding:
            self._release_others(index, (channel,))
        self._count_output(text)
        return self.scanner.feed(channel, text)

    def _may_precede_prefill(self, choice: ChunkChoice) -> bool:
        if isinstance(choice.delta, dict):
            return bool(choice.delta.get("role"))
        return bool(choice.delta and choice.delta.role)

    def _rebuild(self, delta: Delta) -> Any:
        """Return a delta or a message as a dictionary, with all that does not come in pieces scanned and sealed."""
        fields: Json = msgspec.to_builtins(delta)
        visitor = self._visitor
        if isinstance(fields.get("content"), list):
            fields["content"] = _CONTENT_PARTS(fields["content"], visitor)
        for name in fields.keys() & _MODEL_FIELDS.keys():
            fields[name] = _MODEL_FIELDS[name](fields[name], visitor)
        for tool_call in fields.get("tool_calls", ()):
            checkpoint()
            for name in tool_call.keys() & _CALL_FIELDS.keys():
                tool_call[name] = _CALL_FIELDS[name](tool_call[name], visitor)
        for body in _call_bodies(fields):
            if body.get("name"):
                body["name"] = self.scanner.whole(body["name"])
            if not isinstance(body.get("arguments", ""), str):
                body["arguments"] = free_json(body["arguments"], visitor)
        audio = fields.get("audio", {})
        if audio.get("id"):
            audio["id"] = visitor.stored_id(audio["id"])
        if audio.get("expires_at"):  # The upstream's own would show when it finished.
            audio["expires_at"] = self.context.created + _AUDIO_LIFETIME_S
        return fields

    def _runs(self, index: int, delta: Json) -> list[Run]:
        """Return all that the model has generated in a delta, as a run for each field."""
        runs = self._runs_of_lists(index, delta)
        for name, value in delta.items():
            if name in TOP_LEVEL_TEXTS and value and isinstance(value, str):
                runs.append([Piece((index, name), delta, name, field_wrap(name))])
        if delta.get("tool_calls"):
            runs.append(self._run_of_tool_calls(index, delta["tool_calls"]))
        if function_call := delta.get("function_call"):
            self._place_call(index, "function_call", {"function": function_call})
            runs.append([_inner_piece(index, delta, "function_call", "arguments")])
        if delta.get("audio"):
            runs.append([_inner_piece(index, delta, "audio", "transcript")])
        if any(name in _WHOLE_OUTPUTS and value for name, value in delta.items()):
            runs.append([None])
        return runs

    def _runs_of_lists(self, index: int, delta: Json) -> list[Run]:
        runs: list[Run] = []
        if isinstance(delta.get("content"), list):
            runs.append(list(fragments.pieces_of_parts(delta["content"], (index, "content"), field_wrap("content"))))
        for name in _BLOCK_LISTS:
            if blocks := delta.get(name):
                run = list(fragments.pieces_of_blocks(blocks, index, name))
                if run and blocks[0].get("id") and self._is_new_block(index, blocks[0]["id"]):
                    run.insert(0, None)
                runs.append(run)
        return list(filter(None, runs))

    def _is_new_block(self, index: int, block_id: str) -> bool:
        is_new = self._block_ids.get(index) != hash(block_id)
        self._block_ids[index] = hash(block_id)
        return is_new

    def _run_of_tool_calls(self, index: int, tool_calls: list[Json]) -> Run:
        run: Run = []
        for tool_call in tool_calls:
            checkpoint()
            if tool_call.get("custom") and tool_call.get("function"):  # Only one of them can be followed.
                tool_call.pop("function" if tool_call["custom"].get("input") else "custom")
            body_key, key = ("custom", "input") if tool_call.get("custom") else ("function", "arguments")
            body = tool_call.get(body_key, {})
            call = self._place_call(index, "tool_calls", tool_call)
            if tool_call.get("index") != call.number and isinstance(body.get(key), str):
                # A client may go by the index alone, and so join what are two calls here.
                self.scanner.watch((index, "index", tool_call.get("index")), body[key])
            if self.context.assemble and not self.request.get("stream"):
                tool_call["index"] = call.number

            wrap = partial(_tool_call_delta, tool_call.get("index"), body_key, key)
            # Held text can stay back past an entry that has no place for it, but not past the entry after that.
            takes_text = isinstance(body.get(key, ""), str) and (body_key in tool_call or tool_call is tool_calls[-1])
            if takes_text:
                run.append(Piece((index, "tool_calls", call.number), body, key, wrap))
            if call.arguments.is_complete or not takes_text:
                run.append(None)  # A client may take the call as whole at once.
        return run

    def _place_call(self, index: int, field: str, tool_call: Json) -> Call:
        calls = self._calls.get((index, field))
        if calls is None:
            calls = self._calls[index, field] = ToolCalls(self._tool_names)
        self.kept_bytes -= calls.memory_bytes
        call = calls.place(tool_call)
        self.kept_bytes += calls.memory_bytes
        self.scanner.whole(call.name)  # It may have come in pieces.
        return call

    @cached_property
    def _tool_names(self) -> set[str]:
        names = set()
        for tool in chain(self.request.get("tools") or (), self.request.get("functions") or ()):
            checkpoint()
            if isinstance(tool, dict):
                definition = object_at(tool, "function") or object_at(tool, "custom") or tool
                names.update(strings_in(definition.get("name")))
        return names

    def _watch_lists(self, index: int, delta: Json) -> None:
        """Look for a canary that is spread over entries which the scanner otherwise takes one by one."""
        for name in (*_BLOCK_LISTS, "annotations", "executed_tools"):
            if name in delta:
                fragments.watch_entries(delta[name], (index, name), self.scanner)
        if isinstance(delta.get("content"), list):
            parts = [part for part in delta["content"] if part.get("type") != "image_url"]
            fragments.watch_entries(parts, (index, "parts"), self.scanner)

    def _chunk_with_text(self, channel: tuple[Any, ...], text: str) -> Choice:
        index, name, *inner = channel
        is_top_level = name in TOP_LEVEL_TEXTS and not inner
        wrap = field_wrap(name) if is_top_level else self._wraps[index][channel]
        delta: Any = wrap(text)
        return ChunkChoice(index=index, delta=delta)

    def _join_chunks(self, chunks: list[ChunkChoice]) -> Choice:
        index = chunks[0].index
        deltas = [
            chunk.delta if isinstance(chunk.delta, dict) else msgspec.to_builtins(chunk.delta) for chunk in chunks
        ]
        fields = assemble_message(deltas, self._calls_in(index, "tool_calls"), self._calls_in(index, "function_call"))
        message = Message(**fields)
        if not message.content and (message.tool_calls or message.function_call or message.refusal or message.audio):
            message.content = None

        finish_reason = finish_reason_of(chunks)
        if message.tool_calls and finish_reason in ("stop", None) and self._whole_reply_says_tool_calls():
            finish_reason = "tool_calls"
        logprobs = join_logprobs([chunk.logprobs for chunk in chunks])
        return WholeChoice(index=index, finish_reason=finish_reason, message=message, logprobs=logprobs)

    def _calls_in(self, index: int, field: str) -> list[Call]:
        """Return the calls that one field of a choice's deltas has brought."""
        calls = self._calls.get((index, field))
        if calls is None:
            return []
        return calls.calls

    def _whole_reply_says_tool_calls(self) -> bool:
        """Return whether a whole reply with calls would have the finish reason `tool_calls`.

        OpenAI and vLLM say `stop` if the request named the tool.
        """
        tool_choice = object_at(self.request, "tool_choice")
        return self.context.stops_after_calls or not ("function" in tool_choice or "custom" in tool_choice)


def _call_bodies(delta: Json) -> list[Json]:
    """Return each object that has a call's name, and its arguments or input."""
    bodies = [delta.get("function_call")]
    for tool_call in delta.get("tool_calls", ()):
        checkpoint()
        bodies += [tool_call.get("function"), tool_call.get("custom")]
    return list(filter(None, bodies))


def _tool_call_delta(call_index: int | None, body_key: str, key: str, text: str) -> Json:
    labels = {} if call_index is None else {"index": call_index}
    return {"tool_calls": [{**labels, body_key: {key: text}}]}


def _inner_piece(index: int, delta: Json, field: str, key: str) -> Piece:
    return Piece((index, field), delta[field], key, in_object(field_wrap(field), {}, key))


def _has_reasoning(delta: Json) -> bool:
    content = delta.get("content")
    if isinstance(content, list) and content and content[0].get("type") in ("thinking", "reasoning"):
        return True
    return any(map(delta.get, _REASONING_FIELDS))
