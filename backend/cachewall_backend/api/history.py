"""Rewriting a conversation so that a strict chat template takes it. Nothing that was said is dropped."""

import hashlib
from collections.abc import Sequence

from cachewall_backend.api.tools import Json

_ID_CHARACTERS = 9


def with_short_call_ids(turns: Sequence[Json]) -> list[Json]:
    """Give the calls and their results ids of nine letters and digits, which Mistral's templates demand."""
    rewritten = []
    for turn in turns:
        changes: Json = {}
        if turn["role"] == "tool":
            changes["tool_call_id"] = _short_id(turn.get("tool_call_id", ""))
        if "tool_calls" in turn:
            changes["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
        rewritten.append(turn | changes)
    return rewritten


def with_alternating_roles(turns: Sequence[Json]) -> list[Json]:
    """Make the user and the assistant take turns, after at most one system turn.

    Neighbours of one role are joined, a later system turn becomes the user's, and an empty turn fills each gap.
    """
    runs: list[list[Json]] = []
    for turn in turns:
        role = turn["role"]
        previous_role = runs[-1][0]["role"] if runs else "system"
        follows_calls = bool(runs) and "tool_calls" in runs[-1][-1]
        if role == "system" and previous_role != "system":
            role = "user"
        if role in ("assistant", "tool") and previous_role == "system":
            runs.append([{"role": "user", "content": ""}])
        elif role == "user" and (previous_role == "tool" or follows_calls):
            runs.append([{"role": "assistant", "content": ""}])
        if not runs or role == "tool" or follows_calls or role != runs[-1][0]["role"]:
            runs.append([])
        runs[-1].append(turn | {"role": role})
    return [_joined(run) for run in runs]


def with_one_call_a_turn(turns: Sequence[Json]) -> list[Json]:
    """Split each turn that has several calls, which Llama 3's templates refuse."""
    rewritten = []
    for turn in turns:
        if "tool_calls" not in turn:
            rewritten.append(turn)
            continue
        first, *others = turn["tool_calls"]
        rewritten.append(turn | {"tool_calls": [first]})
        rewritten += [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in others]
    return rewritten


def without_system_turns(turns: Sequence[Json]) -> list[Json]:
    """Make the system text the start of the user's first turn, for templates such as Gemma 2's."""
    return with_alternating_roles([turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns])


def without_empty_turns(turns: Sequence[Json]) -> list[Json]:
    """Put an ellipsis into each turn that says nothing, which Mistral's newer templates refuse."""
    return [turn if turn["content"] or "tool_calls" in turn else turn | {"content": "..."} for turn in turns]


def _joined(run: list[Json]) -> Json:
    """Return one turn that says all that several turns of one role do. Only the last may have calls."""
    joined = dict(run[0])
    for key in ("content", "reasoning_content"):
        if texts := [turn[key] for turn in run if turn.get(key)]:
            joined[key] = "\n\n".join(texts)
    if "tool_calls" in run[-1]:
        joined["tool_calls"] = run[-1]["tool_calls"]
    return joined


def _short_id(call_id: str) -> str:
    if len(call_id) == _ID_CHARACTERS and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_CHARACTERS]
