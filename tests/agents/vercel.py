"""The Vercel AI SDK: it reads both files with parallel tool calls. `vercel.mjs` is the program."""

from pathlib import Path
from typing import NamedTuple

from tests.agents.model import Call, Turn
from tests.agents.task import FILES, PROMPT, answer_from, words_in


class Vercel(NamedTuple):
    kind: str  # of the upstream
    provider: str
    function: str  # `generateText` or `streamText`

    def command(self, installed, url, key):
        program = installed / "vercel.mjs"  # Node looks for packages beside it.
        program.write_text(Path(__file__).with_suffix(".mjs").read_text())
        return ["node", program, self.provider, self.function, PROMPT], {"BASE_URL": url + "/v1", "API_KEY": key}

    def script(self, body):
        if words_in(body):
            return Turn(answer_from(body))
        return Turn("I will read them.", tuple(Call("read", {"name": name}) for name in FILES))
