"""The HTTP status that an error stands for, by the number or the name in its body.

An error inside a stream comes under status 200, so its body is all that says whose fault it was.
"""

import re
from collections.abc import Iterable

_MAX_NAME_CHARACTERS = 64
_NOT_A_LETTER = re.compile(r"[^a-z]")

# The codes and types of OpenAI, Azure, Anthropic, Google, Bedrock and the engines, as `_normalized` writes them.
_NAMES_BY_STATUS = {
    400: """badrequest validation value failedprecondition outofrange contextlengthexceeded contextwindowexceeded
        exceedcontextsize stringabovemaxlength maxtokensexceeded tokenlimitexceeded contentfilter
        contentpolicyviolation responsibleaipolicyviolation biopolicy cyberpolicy misalignmentpolicyviolation
        dataresidencymismatch datainspectionfailed unknownparameter toolusefailed jsonvalidatefailed
        emptyimagefile failedtodownloadimage previousresponsenotfound extraforbidden""",
    401: "authentication unauthenticated unauthorized invalidapikey apikeyinvalid invalidauthentication invalidtoken",
    402: "billing paymentrequired",
    403: "permission permissiondenied forbidden accessdenied",
    404: "notfound modelnotfound deploymentnotfound resourcenotfound",
    413: "requesttoolarge payloadtoolarge",
    422: "unprocessableentity unprocessable",
    429: """ratelimit ratelimited ratelimitexceeded ratelimitreached toomanyrequests resourceexhausted throttling
        insufficientquota""",
    500: "server internal internalserver api invalidresponse",
    503: "unavailable serviceunavailable serverisoverloaded slowdown",
    504: "timeout gatewaytimeout deadlineexceeded",
    529: "overloaded",
}
_STATUS_BY_NAME = {name: status for status, names in _NAMES_BY_STATUS.items() for name in names.split()}
_BAD_REQUEST_PREFIXES = ("invalid", "unsupported", "missing", "image")  # as in `invalid_prompt` or `image_too_small`


def status_by_number(values: Iterable[object]) -> int | None:
    """Return the first value that is an error's status, as an integer or as a string of digits."""
    for value in values:
        if isinstance(value, str) and len(value) == 3 and value.isascii() and value.isdigit():
            value = int(value)
        if isinstance(value, int) and 400 <= value < 600:
            return value
    return None


def status_by_name(values: Iterable[object]) -> int | None:
    """Return the status of the first value that is a known code or type."""
    for value in values:
        if not isinstance(value, str) or len(value) > _MAX_NAME_CHARACTERS:
            continue
        name = _normalized(value)
        if name in _STATUS_BY_NAME:
            return _STATUS_BY_NAME[name]
        if name.startswith(_BAD_REQUEST_PREFIXES):
            return 400
    return None


def _normalized(name: str) -> str:
    """Write `BadRequestError`, `bad_request` and `Bad Request` alike."""
    return _NOT_A_LETTER.sub("", name.lower()).removesuffix("error").removesuffix("exception")
