"""What two tenants' prompts have in common under a chat template, and what a proof would find there. No sockets."""

import json
import os
from functools import cache
from typing import NamedTuple

from cachewall.calls.outbound import Walls, build_call, rebuild
from cachewall.dialects import forms
from cachewall.dialects.table import DIALECTS
from cachewall.probes.client import ProbeClient
from cachewall.probes.specimens import Sizes, request_for, specimens_of
from cachewall.providers.kinds import KINDS
from cachewall.walls.partition import Partition
from tests.support.conversations import CHOSEN, TOOL_NAME
from tests.support.rebuilding import KEYRING, route_of
from tests.support.templates import RefusedError, chat_of

OWNER, STRANGER = Partition("a", ("tenant", "a")), Partition("b", ("tenant", "b"))

_LONG_TOKENS = 1176
_CACHED_CHARACTERS = 1000  # A probe sees no shorter hit. Its long text exceeds this, and its short ones together don't.


class Path(NamedTuple):
    """One dialect on one kind of upstream."""

    kind: str
    dialect: str

    @property
    def sender(self):
        return _sender(self.kind, self.dialect)

    def form(self, request):
        return rebuild(self.sender.dialect, request, self.sender.route, KEYRING, OWNER, None).form

    def sent(self, request, partition=OWNER, *, marker=True, **walls):
        """The body that goes upstream."""
        walls = Walls(KEYRING, partition, salt=False, marker=marker, **walls)
        return json.loads(build_call(self.sender.dialect, request, self.sender.route, walls).http.body)

    def chats(self, request, **walls):
        """The same request from two tenants, as a template gets it."""
        return [chat_of(self.sent(request, partition, **walls)) for partition in (OWNER, STRANGER)]


@cache
def _sender(kind, dialect):
    return ProbeClient(None, KEYRING, route_of(kind), None, DIALECTS[dialect], None)


def _in_common(*prompts):
    return os.path.commonprefix(prompts)  # noqa: RUF071 (these are not paths)


def shared_prefix(template, chats):
    return _in_common(*map(template.render, chats))


def leaks(path, template, chats):
    """Whether two tenants' prompts have the tenant's text in common.

    A tool's name cannot carry the marker. One is too short for a hosted provider to cache, so may come first there.
    """
    shared = shared_prefix(template, chats).lower()
    names_allowed = 0 if KINDS[path.kind].self_hosted else 1
    return CHOSEN.lower() in shared or shared.count(TOOL_NAME.lower()) > names_allowed


def is_proven(path, template, form):
    """As `isolation.status` judges it."""
    return not form.uncovered and all(form.layout in proven_layouts(path, template, shape) for shape in form.shapes)


@cache
def proven_layouts(path, template, shape):
    """As `probes.wall` finds them: most leaks break the proof of the whole shape."""
    proven, layouts = set(), path.sender.dialect.layouts
    for layout in layouts:
        outcome = _try_layout(path, template, shape, layout)
        is_broken = outcome == "leak" and layout != forms.BEHIND_SYSTEM and shape != "media"
        if is_broken or (outcome == "not tried" and layout == layouts[0]):
            return set()
        if outcome == "clean":
            proven.add(layout)
    return proven


def _try_layout(path, template, shape, layout):
    for specimen in specimens_of(path.sender, "marker", shape, layout):
        try:
            return _try_specimen(path, template, specimen)
        except RefusedError:
            continue
    return "not tried"


def _try_specimen(path, template, specimen):
    """If the owner's prompt is too short to be cached, the proof makes every text long."""
    for everywhere in (KINDS[path.kind].self_hosted, True):
        owner, stranger, fresh = map(template.render, _specimen_chats(path, specimen, everywhere))
        opening = len(_in_common(owner, fresh))
        if len(owner) - opening > 3 * _CACHED_CHARACTERS:
            is_shared = len(_in_common(owner, stranger)) - opening > _CACHED_CHARACTERS
            return "leak" if is_shared else "clean"
    return "not tried"


@cache
def _specimen_chats(path, specimen, everywhere):
    """An owner's, a stranger's of the same text, and a stranger's of other text."""
    request, other = (request_for(path.sender, specimen, Sizes(_LONG_TOKENS, everywhere)) for _ in range(2))
    system_only = specimen.layout == forms.BEHIND_SYSTEM
    return *path.chats(request, system_only=system_only), chat_of(path.sent(other, STRANGER, system_only=system_only))
