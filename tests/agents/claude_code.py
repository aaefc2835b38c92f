"""Claude Code: it loads a deferred tool, has two subagents read a file each, and compacts before it answers."""

import json
from typing import NamedTuple

from tests.agents.model import Call, Turn
from tests.agents.task import FILES, PROMPT, SUBTASK, SUMMARY, answer_from, assigned_file, words_in


class ClaudeCode(NamedTuple):
    kind: str  # of the upstream
    permissions: str = "default"  # With `auto`, it asks the upstream to review each tool call.

    def command(self, installed, url, key):
        environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}
        options = ["--autocompact", "200000", "--permission-mode", self.permissions]
        return [installed / "node_modules/.bin/claude", "-p", PROMPT, *options], environment

    def script(self, body):
        messages = body["messages"]
        history = json.dumps(messages)
        if "<summary>" in json.dumps(messages[-2:]):
            return Turn(f"<summary>{SUMMARY}{answer_from(messages)}</summary>")
        if SUMMARY in history:
            return Turn(answer_from(messages))
        if name := assigned_file(messages[0]):
            if not words_in(messages):
                return Turn(calls=(Call("Read", {"file_path": name}),))
            if any(tool["name"] == "SubagentHandback" for tool in body["tools"]):
                return Turn(calls=(Call("SubagentHandback", {"message": answer_from(messages)}),))
            return Turn(answer_from(messages))
        if '"tool_use"' not in history:
            return Turn(calls=(Call("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}),))
        if SUBTASK not in history:
            tasks = [{"description": name, "prompt": SUBTASK + name, "run_in_background": False} for name in FILES]
            return Turn("I will ask two agents.", tuple(Call("Agent", task) for task in tasks))
        return Turn(calls=(Call("Bash", {"command": "ls"}),), fills_context=True)
