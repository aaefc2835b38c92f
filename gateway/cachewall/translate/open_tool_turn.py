"""Anthropic's rule that, with thinking on, a turn which is still calling tools must have its thinking."""

from cachewall.dialects.json_values import Json
from cachewall_wire.long_job import checkpoint

THINKING_TYPES = ("thinking", "redacted_thinking")


def lacks_its_thinking(messages: list[Json], *, has_lost_some: bool) -> bool:
    """Return whether a Messages conversation ends in tools' results, and the calls before them came with no thinking.

    A model may think only at the start of such a turn. That start will do, unless some thinking was left out.
    """
    has_results = False
    for message in reversed(messages):
        checkpoint()
        block_types = _block_types(message)
        if message.get("role") == "assistant":
            if not has_results or not block_types.isdisjoint(THINKING_TYPES):
                return False
            if has_lost_some:
                return True
        elif "tool_result" in block_types:
            has_results = True
        elif message.get("role") == "user" and has_results:
            break
    return has_results


def _block_types(message: Json) -> set[str]:
    content = message.get("content")
    if not isinstance(content, list):
        return set()
    return {str(block.get("type")) for block in content if isinstance(block, dict)}
