"""Every route that takes a request in some dialect."""

from cachewall.dialects.base import Dialect
from cachewall.dialects.chat.request import Chat
from cachewall.dialects.completions import Completions
from cachewall.dialects.embeddings import Embeddings
from cachewall.dialects.messages.request import Messages, MessagesCount
from cachewall.dialects.responses.request import Compaction, Responses, ResponsesCount

DIALECTS: dict[str, Dialect] = {one.name: one for one in (Chat(), Completions(), Embeddings(), Responses(), Messages())}
SIDE_ROUTES: tuple[Dialect, ...] = (Compaction(), ResponsesCount(), MessagesCount())

# The paths that run a model, by the name that their proofs have.
PATHS: dict[str, Dialect] = {one.proof_path: one for one in (*DIALECTS.values(), *SIDE_ROUTES) if one.runs_model}
