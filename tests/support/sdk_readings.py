"""What the official SDKs make of a reply, as plain JSON."""

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState


def sdk_for(dialect, root, key):
    if dialect == "messages":
        return anthropic.Anthropic(base_url=root, api_key=key, max_retries=0)
    return openai.OpenAI(base_url=root + "/v1", api_key=key, max_retries=0)


def read_with_sdk(dialect, client, request):
    """Send a request, and return the reply as the SDK has read it, or the error that it reported."""
    try:
        return _READERS[dialect](client, request)
    except (openai.APIConnectionError, anthropic.APIConnectionError):
        raise
    except (openai.APIError, anthropic.APIError) as error:
        body = error.body.get("error", error.body)
        # A stream's error has a status only if nothing has been sent yet.
        return {"error": body["message"], "status": None if request.get("stream") else error.status_code}


def _plain(model):
    return model.model_dump(mode="json", warnings=False, exclude_unset=True)


def _chat(client, request):
    reply = client.chat.completions.create(model="", messages=[], stream=request["stream"], extra_body=request)
    if not request["stream"]:
        return _plain(reply)
    state = ChatCompletionStreamState()
    with reply:
        for chunk in reply:
            state.handle_chunk(chunk)
    return _plain(state.current_completion_snapshot)


def _completions(client, request):
    reply = client.completions.create(model="", prompt="", stream=request["stream"], extra_body=request)
    if not request["stream"]:
        return _plain(reply)
    chunks = list(map(_plain, reply))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return chunks[-1] | {"choices": [choices[-1] | {"text": "".join(choice["text"] for choice in choices)}]}


def _responses(client, request):
    """Agents read a stream event by event, so all of them count. Only where a text is cut into deltas does not."""
    reply = client.responses.create(stream=request["stream"], extra_body=request)
    if not request["stream"]:
        return _plain(reply)
    events = []
    with reply:
        for event in map(_plain, reply):
            if event["type"] == "response.failed":
                return {"error": event["response"]["error"]["message"]}
            if event["type"] == "error":
                return {"error": event["message"]}
            if "delta" in event and events[-1]["type"] == event["type"]:
                events[-1]["delta"] += event["delta"]
            else:
                events.append(event)
    return {"events": events}


def _messages(client, request):
    options = {"model": "", "messages": [], "max_tokens": 1, "extra_body": request}
    if not request["stream"]:
        return _plain(client.messages.create(**options))
    with client.messages.stream(**options) as stream:
        return _plain(stream.get_final_message())


_READERS = {"chat": _chat, "completions": _completions, "responses": _responses, "messages": _messages}
