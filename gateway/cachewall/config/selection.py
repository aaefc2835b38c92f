"""Chooses the version of each policy file that takes effect: the one on disk if it is valid, or else the last good."""

from collections.abc import Mapping
from typing import NamedTuple

from cachewall.config.policy_files import PolicyFile
from cachewall.config.problems import StandingProblem
from cachewall.config.settings import Settings
from cachewall.config.validation import Conflict, policy_conflicts


class Selection(NamedTuple):
    """Policies that are valid together, and the conflicts for which others were passed over."""

    files: dict[str, PolicyFile]  # by name
    conflicts: list[Conflict]


def select_policies(
    candidates: Mapping[str, PolicyFile], last_good: Mapping[str, PolicyFile], settings: Settings
) -> Selection:
    """Put back the last good version of each file that has a mistake, or leave the file out if it has none.

    Of two files that conflict, the one that has changed gives way.
    """
    files = dict(candidates)
    all_conflicts = []

    def has_changed(file: PolicyFile) -> bool:
        return file.name not in last_good or file.written != last_good[file.name].written

    while conflicts := list(policy_conflicts(list(files.values()), settings)):
        all_conflicts += conflicts
        faulty = {conflict.file.name: conflict.file for conflict in conflicts if conflict.other is None}
        for file, _, other in conflicts:
            if other is None or file.name in faulty or other.name in faulty:
                continue
            blamed = other if has_changed(other) and not has_changed(file) else file
            faulty[blamed.name] = blamed
        for name, file in faulty.items():
            if name in last_good and has_changed(file):
                files[name] = last_good[name]
            else:
                del files[name]
    return Selection(files, all_conflicts)


def locate(conflict: Conflict) -> StandingProblem:
    """Find the line of a conflict. This parses its file again."""
    return StandingProblem(conflict.file.problem(*conflict.mistake), conflict.file.policy.tenant)
