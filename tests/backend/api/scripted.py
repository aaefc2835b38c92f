"""A tiny served model that says a given text wherever the sampler allows it, and chat templates for it."""

import json
from contextlib import contextmanager

import tokenizers
import torch

from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.model import serve_engine
from tests.support.tiny import write_tiny_chat_model

END_OF_TURN = 2
CONTEXT_TOKENS = 512

QWEN = """{% if tools %}<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% elif opens_block %}<think>
{% endif %}"""

MISTRAL = """{% set turns = namespace(count=0) %}
{% for m in messages if m.role != "tool" and not m.tool_calls and not (m.role == "system" and m == messages[0]) %}
{% if (m.role == "user") != (turns.count is even) %}{{ raise_exception("roles must alternate") }}{% endif %}
{% set turns.count = turns.count + 1 %}
{% endfor %}
{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in messages %}
{% if m.role == "tool" and m.tool_call_id | length != 9 %}{{ raise_exception("ids have nine characters") }}{% endif %}
[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c | tojson }}{% endfor %}
{% endfor %}"""

LLAMA = """{% if tools %}Call as {"name": NAME, "parameters": {...}}: {{ tools | tojson }}{% endif %}
{% for m in messages %}
{% if m.tool_calls | length > 1 %}{{ raise_exception("one call at once") }}{% endif %}
[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}
{% endfor %}"""

GEMMA = """{% for m in messages %}
{% if m.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("roles must alternate") }}{% endif %}
[{{ m.role }}]{{ m.content }}{% endfor %}"""


def write_model(folder, template, special_tags=(), **generation_config):
    """The tags take the places of some of the tokenizer's own special tokens."""
    write_tiny_chat_model(folder)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for tag, entry in zip(special_tags, tokenizer["added_tokens"][3:], strict=False):
        vocabulary[tag] = vocabulary.pop(entry["content"])
        entry["content"] = tag
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


class Scripted:
    """It takes one request at a time."""

    def __init__(self, backend):
        self.backend = backend
        self.prompt = ""  # the last one
        self._script = []
        self._tokenizer = tokenizers.Tokenizer.from_file(str(backend.folder / "tokenizer.json"))
        self._compute = backend.engine.runner.run
        backend.engine.runner.run = self._run

    def will_say(self, *pieces):
        """Each piece is tokenized by itself, so a tag can be spelled out in two."""
        self._script = [token for piece in pieces for token in self._tokenizer.encode(piece).ids]

    def chat(self, *pieces, stream=False, messages=({"role": "user", "content": "Go on."},), **options):
        """Return the choice that the SDK makes of the reply."""
        self.will_say(*pieces)
        request = {"model": "served", "messages": messages, "temperature": 0, "extra_body": options}
        if not stream:
            return self.backend.sdk.chat.completions.create(**request).choices[0]
        with self.backend.sdk.chat.completions.stream(**request) as events:
            for _ in events:
                pass
            return events.current_completion_snapshot.choices[0]

    def _run(self, step):
        result = self._compute(step)
        prompt = self.backend.engine.scheduler.running[0].prompt.tokens
        self.prompt = self._tokenizer.decode(prompt, skip_special_tokens=False)
        logits = torch.zeros_like(result.logits)
        logits[:, END_OF_TURN] = 30
        for row, span in enumerate(step.spans):
            if 0 <= span.end - len(prompt) < len(self._script):
                logits[row, self._script[span.end - len(prompt)]] = 60
        return result._replace(logits=logits)


@contextmanager
def serve_folder(folder, **settings):
    engine = load_engine(Settings(str(folder), kv_tokens=2048, max_model_len=CONTEXT_TOKENS, device="cpu"))
    with serve_engine(engine, folder=folder, **settings) as backend:
        yield backend


def calls_in(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def reasoning_in(choice):
    return getattr(choice.message, "reasoning_content", None)
