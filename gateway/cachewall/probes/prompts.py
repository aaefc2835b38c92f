"""Synthetic text for probes, and plain requests of it in each dialect."""

import random
import re
import secrets

from cachewall.dialects.base import Dialect
from cachewall.dialects.json_values import Json

# Each is one token in the common vocabularies.
_WORDS = """the of and to in is that for with as on by this from at which have not are was one all their there been
more when will would about other into time some could them than first after most people over such through between
water market number system public school report change service during without against another question government
important program company problem business history country example research process general""".split()  # noqa: SIM905
_NONCE_TOKENS = 8
_WORDS_PER_SENTENCE = 16
_EXAMPLE_CODES = ("k7m2 p9d4 w3h8", "b5n1 t6r0 c8f2")
_MIN_HOSTED_OUTPUT_TOKENS = 16  # Reasoning models refuse fewer.

BREAKPOINT = {"cache_control": {"type": "ephemeral"}}  # where Anthropic is to end a cache entry

Turns = list[tuple[str, str]]  # roles and texts


def prose(tokens: int) -> str:
    """Return about so many tokens of text that nobody has sent before, from its first word on."""
    words = random.choices(_WORDS, k=max(1, tokens - _NONCE_TOKENS))
    for index in range(_WORDS_PER_SENTENCE - 1, len(words), _WORDS_PER_SENTENCE):
        words[index] += "."
    word_count = len(words) * _WORDS_PER_SENTENCE // (_WORDS_PER_SENTENCE + 1) + 1  # A full stop is a token too.
    nonce = secrets.token_hex(5)
    return " ".join([nonce, *words[:word_count]])


def in_groups(code: str) -> str:
    """Write a code in groups of four characters."""
    return " ".join(code[start : start + 4] for start in range(0, len(code), 4))


def repeat_turns(code: str, preamble: str = "") -> Turns:
    """Return a conversation that asks the model to repeat a code, with `preamble` at its very start.

    Even a small model does so if the code is in groups of four and it has seen two worked examples.
    """
    first_example, second_example = _EXAMPLE_CODES
    return [
        ("user", f"{preamble}Repeat: {first_example}"),
        ("assistant", first_example),
        ("user", f"Repeat: {second_example}"),
        ("assistant", second_example),
        ("user", f"Repeat: {in_groups(code)}"),
    ]


def holds(text: str, code: str) -> bool:
    """Return whether a text contains a code, whatever its case, spacing and punctuation."""
    return _letters_and_digits(code) in _letters_and_digits(text)


def request_of(dialect: Dialect, turns: Turns, output_tokens: int, *, hosted: bool) -> Json:
    """Return the body of a plain request with these turns, without its model."""
    sampling = {}
    if hosted:
        output_tokens = max(_MIN_HOSTED_OUTPUT_TOKENS, output_tokens)
    else:
        sampling["temperature"] = 0

    _, first_text = turns[0]
    if dialect.name in ("embeddings", "moderations"):
        return {"input": first_text}
    if dialect.name == "rerank":
        return {"query": "What is this about?", "documents": [first_text]}
    if dialect.name == "completions":
        return {"prompt": _completions_prompt(turns), "max_tokens": output_tokens, **sampling}
    messages: list[Json] = [{"role": role, "content": text} for role, text in turns]
    if dialect.name == "chat":
        return {"messages": messages, "max_tokens": output_tokens, **sampling}
    if dialect.name == "responses":
        if not dialect.streams:  # Compaction takes no settings.
            return _responses_conversation(messages)
        return {**_responses_conversation(messages), "max_output_tokens": output_tokens, "store": False, **sampling}
    if dialect.name == "messages":
        return {**_messages_conversation(messages), "max_tokens": output_tokens, **sampling}
    raise ValueError(f"no probe can be written in the dialect {dialect.name}")


def text_in(reply: object) -> str:
    """Return the generated text of a whole reply, in any dialect."""
    texts = []
    if isinstance(reply, list):
        texts = [text_in(element) for element in reply]
    elif isinstance(reply, dict):
        for key, value in reply.items():
            if key in ("text", "content") and isinstance(value, str):
                texts.append(value)
            else:
                texts.append(text_in(value))
    return "".join(texts)


def _letters_and_digits(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def _completions_prompt(turns: Turns) -> str:
    """Put each turn on a line. After a conversation, the model's answer starts on a line of its own."""
    prompt = "\n".join(text for _, text in turns)
    if len(turns) > 1:
        prompt += "\n"
    return prompt


def _responses_conversation(messages: list[Json]) -> Json:
    body: Json = {}
    if messages[0]["role"] == "system":
        body["instructions"] = messages.pop(0)["content"]
    body["input"] = [{"type": "message", **message} for message in messages]  # llama.cpp needs an assistant's type.
    return body


def _messages_conversation(messages: list[Json]) -> Json:
    # Anthropic caches only up to a breakpoint. One follows the longest text, which a stranger would share.
    longest = max(messages, key=lambda message: len(message["content"]))
    longest["content"] = [{"type": "text", "text": longest["content"], **BREAKPOINT}]
    body: Json = {}
    if messages[0]["role"] == "system":
        body["system"] = messages.pop(0)["content"]
    body["messages"] = messages
    return body
