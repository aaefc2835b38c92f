"""How much CPU time and host memory requests may use outside the model. docs/backend.md lists the same figures."""

from cachewall_backend.api.jobs import PreparedRequest
from cachewall_backend.api.token_rules import TokenRules
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.helpers.helper import Budget

JOB_SECONDS = 2.0
JOB_BYTES = 256 * 2**20

# Each token of a reply may spend this on its grammar. What it leaves is saved for later ones, up to a limit.
TOKEN_SECONDS = 0.025
MAX_SAVED_TOKEN_SECONDS = 1.0

OPEN_REQUESTS_BYTES = 512 * 2**20
REQUEST_BYTES = 64 * 2**10  # for any open request: its connection, its task and its small objects
UNCOUNTED_GRAMMAR_BYTES = 8 * 2**20  # An ordinary grammar needs less, and the engine's queue bounds their number.

_SECONDS_PER_PROMPT_TOKEN = 20e-6
_BYTES_PER_PROMPT_TOKEN = 1024  # while it is being tokenized
_BYTES_PER_REFERENCE = 8
_BYTES_PER_LIST_ITEM = 40
_BYTES_PER_SET_ITEM = 100

_PARAMS_WITHOUT_SCHEMA = ("stop_regex", "allowed_token_ids", "bad_words", "thinking_token_budget")


def for_preparing(capacity: Capacity) -> Budget:
    """Return the budget for a request's body, which grows with the longest prompt that the backend serves."""
    return Budget(
        cpu_seconds=JOB_SECONDS + capacity.max_model_len * _SECONDS_PER_PROMPT_TOKEN,
        memory_bytes=JOB_BYTES + capacity.max_model_len * _BYTES_PER_PROMPT_TOKEN,
        activity="Parsing the request, rendering its chat template and tokenizing it",
    )


def for_compiling(param: str) -> Budget:
    """Return the budget for compiling a schema and finding its first mask."""
    return Budget(JOB_SECONDS, JOB_BYTES, "Compiling the schema", param)


def for_following(saved_seconds: float, param: str) -> Budget:
    """Return the budget for one token of a reply that follows a schema, or another rule."""
    rule = f"`{param}`" if param in _PARAMS_WITHOUT_SCHEMA else "the schema"
    return Budget(saved_seconds, JOB_BYTES, f"Finding the tokens that {rule} allows next", param)


def for_open_requests(capacity: Capacity) -> int:
    """Return the bytes that all open requests may hold. It has room for a full queue of the longest prompts."""
    longest_prompt_bytes = capacity.max_model_len * (_BYTES_PER_LIST_ITEM + _BYTES_PER_REFERENCE)
    return OPEN_REQUESTS_BYTES + capacity.max_sequences * longest_prompt_bytes


def size_of(request: PreparedRequest) -> int:
    """Estimate the bytes that a request holds while the engine has it. Each choice has its own list of tokens."""
    prompt_tokens = sum(len(prompt.tokens) for prompt in request.prompts)
    size_bytes = prompt_tokens * (_BYTES_PER_LIST_ITEM + request.n * _BYTES_PER_REFERENCE)
    size_bytes += (len(request.sampling.stop_tokens) + len(request.sampling.logit_bias)) * _BYTES_PER_SET_ITEM
    if request.tools is not None:
        size_bytes += sum(len(name) + _BYTES_PER_SET_ITEM for name in request.tools.names)
    if request.rules is not None:
        size_bytes += _size_of_rules(request.rules)
    return size_bytes + sum(map(len, request.echoes))


def _size_of_rules(rules: TokenRules) -> int:
    size_bytes = (len(rules.allowed_tokens or ()) + sum(map(len, rules.bad_words))) * _BYTES_PER_LIST_ITEM
    if rules.grammar is not None:
        size_bytes += len(rules.grammar.lark)
    return size_bytes
