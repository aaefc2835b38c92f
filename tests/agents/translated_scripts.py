"""What a model does for Claude Code and Codex when it gets their requests in another dialect."""

import json
import re

from tests.agents.claude_code import ClaudeCode
from tests.agents.codex import Codex
from tests.agents.model import Call, Turn
from tests.agents.task import FILES, SUBTASK, SUMMARY, answer_from, assigned_file, words_in

THOUGHT = "The files will tell."


def turns_of(body):
    """The messages or items of a request in any dialect, less its system text."""
    return [turn for turn in body.get("messages") or body["input"] if turn.get("role") != "system"]


def tool_names(body):
    return [tool.get("function", tool)["name"] for tool in body.get("tools", ())]


def times_called(body, name):
    return len(re.findall(f'"name": "{name}"', json.dumps(turns_of(body))))


def thinking(script):
    """Return a script that gives reasoning with each of its turns."""
    return lambda self, body: script(self, body)._replace(thought=THOUGHT)


class TranslatedClaudeCode(ClaudeCode):
    """It has two subagents read a file each, runs a command twice, and compacts before it answers."""

    @thinking
    def script(self, body):
        turns = turns_of(body)
        if "<summary>" in json.dumps(turns[-2:]):
            return Turn(f"<summary>{SUMMARY}{answer_from(turns)}</summary>")
        if SUMMARY in json.dumps(turns):
            return Turn(answer_from(turns))
        if name := assigned_file(turns[0]):
            return Turn(answer_from(turns)) if words_in(turns) else Turn(calls=(Call("Read", {"file_path": name}),))
        if not times_called(body, "Agent"):
            tasks = [{"description": name, "prompt": SUBTASK + name, "run_in_background": False} for name in FILES]
            return Turn("I will ask two agents.", tuple(Call("Agent", task) for task in tasks))
        return Turn(calls=(Call("Bash", {"command": "ls"}),), fills_context=times_called(body, "Bash") > 0)


class StepByStepClaudeCode(ClaudeCode):
    """It makes five calls, one to a turn, and then answers."""

    STEPS = (
        Call("Bash", {"command": "ls"}),
        *(Call("Read", {"file_path": name}) for name in FILES),
        Call("Bash", {"command": "pwd"}),
        Call("Bash", {"command": "ls -l"}),
    )

    def step_of(self, body):
        return times_called(body, "(?:Bash|Read)")

    @thinking
    def script(self, body):
        step = self.step_of(body)
        return Turn(calls=(self.STEPS[step],)) if step < len(self.STEPS) else Turn(answer_from(turns_of(body)))


class TranslatedCodex(Codex):
    """It has two subagents read a file each, through namespaced tools, and compacts before it answers.

    Its default model runs commands through a freeform tool, and `gpt-5.5` writes a file with one. A model that it
    does not know has no freeform tool.
    """

    def command(self, installed, url, key):
        command, environment = super().command(installed, url, key)
        return [str(word).replace("read-only", "workspace-write") for word in command], environment

    @thinking
    def script(self, body):
        turns = turns_of(body)
        history = json.dumps(turns)
        if "CONTEXT CHECKPOINT COMPACTION" in json.dumps(turns[-2:]):
            return Turn(SUMMARY + answer_from(turns))
        if SUMMARY in history:
            return Turn(answer_from(turns))
        if name := assigned_file([turn for turn in turns if turn.get("role") == "user"]):
            return Turn(answer_from(turns)) if words_in(turns) else Turn(calls=(_run(body, f"cat {name}"),))
        if "apply_patch" in tool_names(body) and not times_called(body, "apply_patch"):
            patch = '*** Begin Patch\n*** Add File: plan\n+Read "both" files.\n*** End Patch\n'
            return Turn(calls=(Call("apply_patch", {"input": patch}),))
        if not times_called(body, "collaboration__spawn_agent"):
            tasks = [{"task_name": name, "message": SUBTASK + name, "fork_turns": "none"} for name in FILES]
            return Turn("I will ask two agents.", tuple(Call("collaboration__spawn_agent", task) for task in tasks))
        if len(words_in(turns)) < len(FILES):
            return Turn(calls=(Call("collaboration__wait_agent", {"timeout_ms": 10_000}),))
        return Turn(calls=(_run(body, "ls"),), fills_context=True)


def _run(body, command):
    arguments = {"cmd": command, "login": False}
    if "exec_command" in tool_names(body):
        return Call("exec_command", arguments)
    return Call("functions__exec", {"input": f"text(await tools.exec_command({json.dumps(arguments)}))"})
