"""The public prefix of one call: whether its request can have one, and putting the partition behind it."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cachewall.dialects.base import Dialect, SystemText
from cachewall.dialects.forms import Form
from cachewall.dialects.json_values import Json, strings_in
from cachewall.dialects.public.declared import PublicPrefix
from cachewall.dialects.public.matching import Match, NearMiss, find_prefix
from cachewall.dialects.public.splitting import Breakpoint, as_declared, fit_cache_controls, write_system_text
from cachewall.upstreams.routes import Route
from cachewall.walls.keyring import Keyring

_OPENAI_MODEL_WITH_BREAKPOINTS = re.compile(r"gpt-(5\.([6-9]|\d\d)|[6-9])")  # GPT-5.6 and later
_LACKS_PREFIX = "a request does not start with the public prefix that it was to use"


class PublicPart(NamedTuple):
    """A public prefix that a call shares with other partitions."""

    prefix: PublicPrefix
    marks_only_turns: bool = False  # The marker stays out of the system text, since tools may be printed behind that.

    def salt(self, keyring: Keyring, route: Route) -> str:
        """Derive the prefix's own salt, which no other request gets."""
        return keyring.derive("public-salt/1", route.upstream_name, self.prefix.digest).hex()

    def hint(self, keyring: Keyring, route: Route) -> str:
        """Derive the routing hint that brings the prefix's requests to one cache."""
        return keyring.derive("public-hint/1", route.upstream_name, self.prefix.digest).hex()

    def needs_marker(self, route: Route) -> bool:
        """Return whether only the marker keeps the rest of the prompt apart."""
        return self.marks_only_turns or not route.kind.public_field


def match_prefix(
    dialect: Dialect, request: Json, form: Form, route: Route, prefixes: Sequence[PublicPrefix]
) -> Match | NearMiss | None:
    """Return the prefix that a rebuilt request can use, or why it cannot use one that it comes close to."""
    system = dialect.system_text(request, route.rendering)
    if system is None:
        return None
    found = find_prefix(prefixes, system, request.get("tools") or [])
    if isinstance(found, Match):
        obstacle = _obstacle(dialect, request, form, route, system)
        if obstacle:
            return NearMiss(found.prefix, obstacle)
    return found


def needs_only_turns_marked(dialect: Dialect, request: Json, match: Match) -> bool:
    """Return whether a request's tools and system text are all declared, and the user has a turn for the marker."""
    if not match.prefix.tools or match.has_own_system_text:
        return False
    return any(turn.get("role") == "user" for turn in dialect.turns(request))


def split_at_prefix(
    dialect: Dialect, request: Json, route: Route, public: PublicPart, line: str, mark: Callable[[], None]
) -> None:
    """Have `mark` put the canary in a rebuilt request, but keep it out of the public part and put `line` behind that.

    Raises `RuntimeError` if the request does not have that prefix, since its text would then be shared.
    """
    system = dialect.system_text(request, route.rendering)
    if system is None:
        raise RuntimeError(_LACKS_PREFIX)
    match = find_prefix([public.prefix], system, request.get("tools") or [])
    if not isinstance(match, Match) or (public.marks_only_turns and match.has_own_system_text):
        raise RuntimeError(_LACKS_PREFIX)

    tools = request.pop("tools", None)
    mark()
    if tools:
        request["tools"] = as_declared(tools, match)
    if public.marks_only_turns:
        system.write(match.prefix.text)
        return

    ending = _breakpoint_field(dialect, route)
    if ending and not system.part_type:
        system = _instructions_as_message(request)
    write_system_text(system, match, line, ending)
    if ending == "cache_control":
        fit_cache_controls(request, system)


def _obstacle(dialect: Dialect, request: Json, form: Form, route: Route, system: SystemText) -> str:
    """Return why a request that starts with a prefix cannot use it, if it cannot."""
    if form.uncovered:
        return f"{form.uncovered} may come ahead of it"
    if _has_stored_turns(dialect, request) and not route.rendering.keeps_order:
        return "stored turns, which may have no marker, may come ahead of it"
    if request.get("functions"):
        return "the request has `functions`, and only `tools` can be declared"
    if system.holder is not request and system.holder.get("name"):
        return "the system message has a name, which may come ahead of it"
    if _may_be_dropped_unnoticed(dialect, route, system):
        return "it is in a `developer` message, which a template may drop together with the marker"
    if "schema" in form.shapes and not route.kind.self_hosted:
        return "the output schema may come ahead of it"
    for name in ("chat_template_kwargs", *route.upstream.allow_fields):
        if name != "service_tier" and strings_in(request.get(name)):
            return f"`{name}` has text, which may come ahead of it"
    if _breakpoint_field(dialect, route) and not system.part_type and not _may_move_instructions(request):
        return "this model needs a breakpoint, which `instructions` can be given only with `store: false`"
    return ""


def _has_stored_turns(dialect: Dialect, request: Json) -> bool:
    """Return whether the upstream adds turns that it has stored. An engine may then ignore the new instructions."""
    if any(request.get(name) for name in ("previous_response_id", "conversation", "prompt")):
        return True
    return any(turn.get("type") == "item_reference" for turn in dialect.turns(request))


def _may_be_dropped_unnoticed(dialect: Dialect, route: Route, system: SystemText) -> bool:
    """Return whether the system text has a role that a template may not know, and that no probe opens a chat with."""
    if dialect.name != "chat" or route.rendering.keeps_order or route.kind.public_field:
        return False
    return system.holder.get("role") != "system"


def _breakpoint_field(dialect: Dialect, route: Route) -> Breakpoint | None:
    """Return the field that tells the upstream where a cached prefix ends, if it needs to be told."""
    if dialect.name == "messages" and not route.kind.self_hosted:
        return "cache_control"
    if route.kind.is_openai and _OPENAI_MODEL_WITH_BREAKPOINTS.search(route.upstream_model):
        return "prompt_cache_breakpoint"
    return None


def _may_move_instructions(request: Json) -> bool:
    """Return whether a first message can stand in for `instructions`, which are never stored."""
    return request.get("store") is False and not request.get("previous_response_id") and not request.get("conversation")


def _instructions_as_message(request: Json) -> SystemText:
    """Move a request's `instructions` into a first message, whose parts can carry a breakpoint."""
    message = {"type": "message", "role": "developer", "content": request.pop("instructions")}
    turns = request.get("input") or []
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    request["input"] = [message, *turns]
    return SystemText(message, "content", "input_text")
