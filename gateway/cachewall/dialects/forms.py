"""The form of a request, which a probe must have tried before a proof covers that request.

A form has three parts: the request's shapes, its layout, and anything of the tenant's that a chat template may print
ahead of the marker. `conversations.py` finds the layout, and `marker_coverage.py` checks the tools and settings.
"""

from msgspec import Struct

# A shape is a part that an upstream may handle in code of its own. Every request has the first.
SHAPES = ("plain", "tools", "schema", "media")

# A layout is the way in which a conversation opens.
USER_FIRST = "user first"  # There is no system text.
SYSTEM_FIRST = "system first"  # There is one, and then the user speaks.
MIXED_SYSTEM = "mixed system"  # There are several, or one that comes late.
BEHIND_SYSTEM = "behind system"  # There is one, and then a turn that no marker of its own can cover.
LAYOUTS_WITH_SYSTEM = (SYSTEM_FIRST, MIXED_SYSTEM, BEHIND_SYSTEM)
# With a public prefix: the system text is all declared, so the marker can follow the tools, in the user's turn.
DECLARED_SYSTEM = "declared system"

# The layouts of a raw prompt.
TEXT = "text"
TOKEN_IDS = "token ids"
BATCH = "batch"

# What a chat template may print ahead of the marker. In a message, each is followed by "may come ahead of the marker".
OPENING_TURN = "an opening turn that is not the user's plain text"
LATER_TURN = "a later turn, once the upstream has dropped the oldest,"
UNLED_MEDIA = "an image or a file that no `system` message leads"
SYSTEM_PARTS = "a part of a system message that is not text"
TOOL_NAME = "a tool's name that is not a plain identifier"
BUILT_IN_TOOL = "a built-in or deferred tool"
UNLED_TOOLS = "a tool in a conversation that does not open with its `system` message"
LATE_TOOL = "a tool that is defined within the conversation"
FREE_SETTING = "a setting with free text"
SUBAGENTS = "the prompt of an agent that the provider starts"
UNKNOWN_TYPE = "a type or a tool's setting that the gateway does not know"


class Form(Struct, frozen=True):
    """What must have been proven for one request to count as partitioned."""

    shapes: tuple[str, ...]  # in the order of `SHAPES`
    layout: str
    uncovered: str = ""  # what of the tenant's may come ahead of the marker, if anything


def shapes_of(*, has_tools: bool, has_schema: bool, has_media: bool) -> tuple[str, ...]:
    """Return the shapes of a request that has these parts, in the order of `SHAPES`."""
    shapes = ["plain"]
    if has_tools:
        shapes.append("tools")
    if has_schema:
        shapes.append("schema")
    if has_media:
        shapes.append("media")
    return tuple(shapes)
