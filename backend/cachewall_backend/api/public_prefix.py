"""Finding where a prompt's public prefix ends. This runs in helper processes.

The public part is rendered and tokenized without the rest of the request. Only as far as the real prompt has those very
tokens is it public. So no token of a tenant's gets into a public page, whatever the template or the tokenizer does.
"""

from collections.abc import Sequence
from functools import lru_cache
from os.path import commonprefix

from cachewall_backend.api.messages import Message
from cachewall_backend.api.prompts import PromptContext
from cachewall_backend.api.schema import ChatRequest
from cachewall_backend.memory.layout import PublicPages
from cachewall_backend.memory.prefix import public_pages_for
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.errors import invalid


def find_public_pages(body: ChatRequest, tokens: Sequence[int], context: PromptContext) -> PublicPages:
    """Return the pages of a prompt that hold only what its `cache_public` declares. Raises `ApiError`."""
    public = body.cache_public
    if public is None:
        return PublicPages()
    first = body.messages[0]
    if not body.cache_salt:
        raise invalid("`cache_public` needs a `cache_salt` for the rest of the prompt.", "cache_public")
    if first.role not in ("system", "developer") or public.characters > len(first.text()):
        raise invalid("`cache_public` needs a system message first, of at least that many characters.", "cache_public")

    renderings = [_render_with(filler, body, public.characters, context) for filler in ("A", "B")]
    public_text = commonprefix(renderings)  # noqa: RUF071 (these are not paths)
    shared_tokens = 0
    for public_token, token in zip(_tokens_of(context.tokenizer, public.salt, public_text), tokens, strict=False):
        if public_token != token:
            break
        shared_tokens += 1
    return public_pages_for(public.salt, shared_tokens)


def _render_with(filler: str, body: ChatRequest, characters: int, context: PromptContext) -> str:
    """Render the public part, with `filler` in the places of the tenant's own text.

    The request's template variables are the tenant's too, so the template gets none of them here.
    """
    text = body.messages[0].text()
    system_text = text[:characters] + (filler if len(text) > characters else "")
    messages = [Message(role="system", content=system_text), Message(role="user", content=filler)]
    return context.renderer.render(messages, body.tools, variables={})


@lru_cache(maxsize=8)
def _tokens_of(tokenizer: Tokenizer, salt: str, text: str) -> list[int]:
    """Tokenize a public text, but for its last token, which may merge with what follows.

    The salt keeps the time of this call from telling anyone what was sent under another salt.
    """
    return tokenizer.encode(text, add_special=False)[:-1]
