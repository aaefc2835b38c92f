"""Synthetic text, and plain requests of it in each dialect."""

import random
import re
import secrets

from cachewall.dialects.base import Dialect
from cachewall.dialects.shapes import Json

# Each is one token in the common vocabularies.
_WORDS = """the of and to in is that for with as on by this from at which have not are was one all their there been
more when will would about other into time some could them than first after most people over such through between
water market number system public school report change service during without against another question government
important program company problem business history country example research process general""".split()  # noqa: SIM905
_EXAMPLES = ("k7m2 p9d4 w3h8", "b5n1 t6r0 c8f2")

BREAKPOINT = {"cache_control": {"type": "ephemeral"}}

Turns = list[tuple[str, str]]  # roles and texts


def prose(tokens: int) -> str:
    """Text that nobody has sent before, from its first word on."""
    words = random.choices(_WORDS, k=max(1, tokens - 8))
    words[15::16] = [word + "." for word in words[15::16]]
    return f"{secrets.token_hex(5)} " + " ".join(words[: len(words) * 16 // 17 + 1])


def in_groups(code: str) -> str:
    return " ".join(code[at : at + 4] for at in range(0, len(code), 4))


def repeat_turns(code: str, preamble: str = "") -> Turns:
    """A small model repeats a code if it is in groups of four and it has seen two worked turns."""
    turns: Turns = []
    for example in _EXAMPLES:
        turns += [("user", f"{preamble if not turns else ''}Repeat: {example}"), ("assistant", example)]
    return [*turns, ("user", f"Repeat: {in_groups(code)}")]


def holds(text: str, code: str) -> bool:
    return re.sub(r"[\W_]", "", code).lower() in re.sub(r"[\W_]", "", text).lower()


def request_of(dialect: Dialect, turns: Turns, output_tokens: int, *, hosted: bool) -> Json:
    limit = max(16, output_tokens) if hosted else output_tokens  # Reasoning models refuse fewer.
    sampling = {} if hosted else {"temperature": 0}
    if dialect.name == "embeddings":
        return {"input": turns[0][1]}
    if dialect.name == "completions":
        prompt = "\n".join(words for _, words in turns) + ("\n" if len(turns) > 1 else "")
        return {"prompt": prompt, "max_tokens": limit, **sampling}
    messages: list[Json] = [{"role": role, "content": words} for role, words in turns]
    if dialect.name == "chat":
        return {"messages": messages, "max_tokens": limit, **sampling}
    if dialect.name == "responses":
        system = {"instructions": messages.pop(0)["content"]} if turns[0][0] == "system" else {}
        messages = [{"type": "message", **message} for message in messages]  # llama.cpp needs it of an assistant.
        if not dialect.streams:  # Compaction takes no settings.
            return {**system, "input": messages}
        return {**system, "input": messages, "max_output_tokens": limit, "store": False, **sampling}
    # Anthropic caches only up to a breakpoint. One follows the longest text, which a stranger would share.
    longest = max(messages, key=lambda message: len(message["content"]))
    longest["content"] = [{"type": "text", "text": longest["content"], **BREAKPOINT}]
    system = {"system": messages.pop(0)["content"]} if turns[0][0] == "system" else {}
    return {**system, "messages": messages, "max_tokens": limit, **sampling}


def text_in(reply: object) -> str:
    """The generated text of a whole reply, in any dialect."""
    if isinstance(reply, list):
        return "".join(map(text_in, reply))
    if isinstance(reply, dict):
        return "".join(
            value if key in ("text", "content") and isinstance(value, str) else text_in(value)
            for key, value in reply.items()
        )
    return ""
