"""Claude Code's billing block: a first system block that Anthropic reads, and which changes with every request."""

import re
from typing import Any

from cachewall.dialects.json_values import Json, text_of

_PLAIN_BLOCK = re.compile(r"x-anthropic-billing-header:(?: ?[a-z_]{1,32}=[\w.-]{0,64}+;?){0,8}\s{0,2}", re.ASCII)
_LINE = re.compile(r"x-anthropic-billing-header:(?: ?[\w-]{1,64}=[^;\s]{0,256}+;?){0,16}\s{0,4}", re.ASCII)


def starts_with_plain_billing_block(system: Any) -> bool:
    """Return whether the system text opens with a billing block that is plain enough to stand ahead of the marker."""
    return isinstance(system, list) and _PLAIN_BLOCK.fullmatch(text_of(system[:1])) is not None


def without_billing_line(text: str) -> str:
    """Return a system text without the billing line at its start."""
    line = _LINE.match(text)
    if line is None:
        return text
    return text[line.end() :]


def remove_billing_block(request: Json) -> None:
    """Take the billing block out of a rebuilt request. Any other upstream would print it, and so never hit."""
    system = request.get("system")
    if not system:
        return
    if isinstance(system, str):
        system = without_billing_line(system)
    elif system[0]["type"] == "text" and system[0].get("text"):
        first_block, *other_blocks = system
        first_block["text"] = without_billing_line(first_block["text"])
        if not first_block["text"]:
            system = other_blocks
    if system:
        request["system"] = system
    else:
        del request["system"]
