"""Codex: it has two subagents read a file each, and compacts before it answers."""

import json
from typing import NamedTuple

from tests.agents.model import Call, Turn
from tests.agents.task import FILES, PROMPT, SUBTASK, SUMMARY, answer_from, assigned_file, words_in

_COLLABORATION = {"namespace": "collaboration"}


class Codex(NamedTuple):
    kind: str  # of the upstream
    compaction: str  # `remote` with its built-in provider, and `local` with any other
    model: str = ""  # in place of its default

    def command(self, installed, url, key):
        settings = {"approval_policy": "never", "sandbox_mode": "read-only", "model_reasoning_summary": "auto"}
        if self.compaction == "remote":
            settings["openai_base_url"] = url + "/v1"
        else:
            provider = {"name": "gateway", "base_url": url + "/v1", "env_key": "CODEX_API_KEY"}
            settings |= {f"model_providers.gateway.{name}": value for name, value in provider.items()}
            settings["model_provider"] = "gateway"
        if self.model:
            settings |= {"model": self.model, "features.multi_agent_v2": True, "web_search": "indexed"}
        options = [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
        command = [installed / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", *options, PROMPT]
        return command, {"CODEX_API_KEY": key}

    def script(self, body):
        items = body["input"]
        history = json.dumps(items)
        if self.compaction == "remote" and any(item.get("type") == "compaction_trigger" for item in items[-2:]):
            return Turn(compaction=SUMMARY + answer_from(items))
        if self.compaction == "local" and "CONTEXT CHECKPOINT COMPACTION" in json.dumps(items[-2:]):
            return Turn(SUMMARY + answer_from(items))
        if SUMMARY in history:
            return Turn(answer_from(items))
        if name := assigned_file([item for item in items if item.get("type") == "agent_message"]):
            return Turn(answer_from(items)) if words_in(items) else Turn(calls=(_run(body, f"cat {name}"),))
        if SUBTASK not in history:
            return Turn("I will ask two agents.", (_spawn(FILES[0], encrypted=True), _spawn(FILES[1], encrypted=False)))
        if len(words_in(items)) < len(FILES):
            return Turn(calls=(Call("wait_agent", {"timeout_ms": 10_000}, _COLLABORATION),))
        return Turn(calls=(_run(body, "ls"),), fills_context=True)


def _spawn(name, *, encrypted):
    """Codex hands a task on as an encrypted part, unless the call has an empty list of encrypted arguments."""
    arguments = {"task_name": name, "message": SUBTASK + name, "fork_turns": "none"}
    return Call(
        "spawn_agent", arguments, _COLLABORATION | {"encrypted_function_args": ["message"] if encrypted else []}
    )


def _run(body, command):
    """Newer models reach the shell only through JavaScript."""
    arguments = {"cmd": command, "login": False}
    if any(tool.get("name") == "exec_command" for tool in body.get("tools", ())):
        return Call("exec_command", arguments)
    return Call("exec", f"text(await tools.exec_command({json.dumps(arguments)}))")
