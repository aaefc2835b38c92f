"""Judging a field that the gateway does not know by its name: whether it may show what a tenant must not see."""

import re

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|-")

_CACHE = re.compile(r"cach|usage|timing")
_TIME_OR_ACCOUNT = re.compile(
    r"""
    latency | duration | elapsed | prefill | ttft | (^|_)(ms|us|ns|secs?|seconds|time|timestamp|created|at|hits?|kv)$
    | organi[sz]ation | (^|_)(org|project|workspace|account|subscription)(_id)?$ | api_?key | authori[sz] | rate_?limit
    """,
    re.VERBOSE,
)
_TOKEN_COUNT = re.compile(r"(^|_)tokens$")  # An error needs no such rule, since it keeps only listed numbers.
_PRIVATE_IN_ERRORS = re.compile(
    r"""
    ^(input|body|request|payload|headers?)$                                           # the request, as it went upstream
    | time | created | slot                                                                             # signals
    | (^|_)(id|ids|key|token)$ | account | project | workspace | subscription | consumer | owner
    | user | email | quota | billing | credit | balance | secret | cookie                               # the account
    | trace | stack | debug | host | endpoint | api_base | replica | worker                             # the servers
    """,
    re.VERBOSE,
)


def snake_case(key: str) -> str:
    """Return a key in the one spelling that rules are written for, so that `fileId` is judged as `file_id` is."""
    return _WORD_START.sub("_", key).lower()


def is_hidden_in_output(key: str, *, is_allowed: bool) -> bool:
    """Return whether a field of a reply may tell of the cache or, unless allowed, a time or the account."""
    name = snake_case(key)
    if _CACHE.search(name):
        return True
    return not is_allowed and bool(_TIME_OR_ACCOUNT.search(name) or _TOKEN_COUNT.search(name))


def is_hidden_in_error(key: str) -> bool:
    """Return whether a field of an error may tell of those, or of the request or the servers."""
    name = snake_case(key)
    return any(pattern.search(name) for pattern in (_CACHE, _TIME_OR_ACCOUNT, _PRIVATE_IN_ERRORS))
