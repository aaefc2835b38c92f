"""The table of every path that takes a request in some dialect."""

from cachewall.dialects.base import Dialect
from cachewall.dialects.chat.request import Chat
from cachewall.dialects.completions import Completions
from cachewall.dialects.embeddings import Embeddings
from cachewall.dialects.messages.request import Messages, MessagesCount
from cachewall.dialects.responses.request import Compaction, Responses, ResponsesCount

# The main path of each dialect, by the dialect's name.
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (Chat(), Completions(), Embeddings(), Responses(), Messages())
}

# The other paths, each of which shares its name with a main one.
SECONDARY_PATHS: tuple[Dialect, ...] = (Compaction(), ResponsesCount(), MessagesCount())

# The paths that run a model, by the name that their proofs have.
PATHS: dict[str, Dialect] = {
    dialect.proof_path: dialect for dialect in (*DIALECTS.values(), *SECONDARY_PATHS) if dialect.runs_model
}
