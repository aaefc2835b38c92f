"""Tools for a model whose chat template has none that we can read: they and their calls are written as text.

The form is that of the Hermes and Qwen models. Each message is rewritten by itself, so a conversation's next turn
still extends the last.
"""

import json
from collections.abc import Sequence

from cachewall_backend.api.tools import Json

_INSTRUCTIONS = """You may call these tools:
<tools>
{tools}
</tools>
To call one, write: <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>"""


def with_tools_described(turns: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """Add the tools after the system text, which thus stays first in the prompt."""
    instructions = _INSTRUCTIONS.format(tools="\n".join(_encode(tool["function"]) for tool in tools))
    first, *others = turns
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]
    return [{"role": "system", "content": instructions}, *turns]


def with_calls_as_text(turns: Sequence[Json]) -> list[Json]:
    """Write the calls into the assistant's text, and their results as the user's."""
    return [_as_text(turn) for turn in turns]


def _as_text(turn: Json) -> Json:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
    if "tool_calls" not in turn:
        return turn
    calls = [f"<tool_call>{_encode(call['function'])}</tool_call>" for call in turn["tool_calls"]]
    others = {key: value for key, value in turn.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _encode(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
