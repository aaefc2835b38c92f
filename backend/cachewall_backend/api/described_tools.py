"""Tools for a model whose chat template has none: they and their calls are written into the messages' text.

The form is that of the Hermes and Qwen models. Each message is rewritten by itself, so a conversation's next turn
still extends the last.
"""

import json
from collections.abc import Sequence

from cachewall_backend.api.tools import Json, ToolFormat

DESCRIBED_FORMAT = ToolFormat(openers=("<tool_call>",))

_INSTRUCTIONS = """You may call these tools:
<tools>
{tools}
</tools>
To call one, write: <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>"""


def with_tools_described(turns: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """Return turns that have only text. The tools follow the system text, which thus stays first in the prompt."""
    plain_turns = [_as_text(turn) for turn in turns]
    if not tools:
        return plain_turns
    instructions = _INSTRUCTIONS.format(tools="\n".join(_encode(tool["function"]) for tool in tools))
    first, *others = plain_turns
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]
    return [{"role": "system", "content": instructions}, *plain_turns]


def _as_text(turn: Json) -> Json:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
    if "tool_calls" not in turn:
        return turn
    calls = [f"<tool_call>{_encode(call['function'])}</tool_call>" for call in turn["tool_calls"]]
    return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))}


def _encode(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
