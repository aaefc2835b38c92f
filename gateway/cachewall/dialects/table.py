"""The table of every path that takes a request in some dialect."""

from cachewall.dialects.base import Dialect
from cachewall.dialects.chat.request import Chat
from cachewall.dialects.completions import Completions
from cachewall.dialects.embeddings import Embeddings
from cachewall.dialects.messages.request import Messages, MessagesCount
from cachewall.dialects.responses.request import Compaction, Responses, ResponsesCount
from cachewall.dialects.single_purpose.images import Images
from cachewall.dialects.single_purpose.moderations import Moderations
from cachewall.dialects.single_purpose.rerank import Rerank
from cachewall.dialects.single_purpose.speech import Speech
from cachewall.dialects.single_purpose.transcriptions import Transcriptions

_TEXT_DIALECTS = (Chat(), Completions(), Embeddings(), Responses(), Messages())
_SINGLE_PURPOSE_DIALECTS = (Moderations(), Rerank(), Transcriptions(), Speech(), Images())

# The main path of each dialect, by the dialect's name.
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (*_TEXT_DIALECTS, *_SINGLE_PURPOSE_DIALECTS)}

# The other paths, each of which shares its name with a main one.
SECONDARY_PATHS: tuple[Dialect, ...] = (Compaction(), ResponsesCount(), MessagesCount())

# The paths that run a model, by the name that their proofs have.
PATHS: dict[str, Dialect] = {
    dialect.proof_path: dialect for dialect in (*DIALECTS.values(), *SECONDARY_PATHS) if dialect.runs_model
}
