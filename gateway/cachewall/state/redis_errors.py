"""Saying why a call to Redis failed, and which setting may be the cause."""

from redis.exceptions import (
    AskError,
    AuthenticationError,
    ClusterDownError,
    NoPermissionError,
    ReadOnlyError,
    RedisClusterException,
)

from cachewall.config.redis_url import RedisLocation

_IS_A_CLUSTER = "it is a node of a Redis Cluster, so the URL needs the scheme redis+cluster://"


def describe_error(error: BaseException, location: RedisLocation, *, was_reached: bool = False) -> str:
    """Describe an error. Once the server `was_reached`, a broken connection is no sign of a wrong scheme."""
    if isinstance(error, RedisClusterException) and error.__cause__:
        error = error.__cause__
    text = str(error) or "it did not answer in time"
    if "Cluster mode is not enabled" in text:
        return "it is not a node of a cluster, or the user may not run CLUSTER SLOTS"
    if isinstance(error, AskError):  # This includes MOVED.
        return _IS_A_CLUSTER if location.topology == "single" else "the gateway's hash slot is moving to another node"
    if "SELECT is not allowed in cluster mode" in text:
        return _IS_A_CLUSTER
    if isinstance(error, ClusterDownError):
        return f"the cluster is down: {text}"
    if isinstance(error, ReadOnlyError):
        return "it is a replica, and takes no writes"
    if isinstance(error, AuthenticationError):
        return f"the user or the password in the URL is wrong or missing: {text}"
    if isinstance(error, NoPermissionError):
        return f"the user needs `~cachewall:* +@all -@dangerous`: {text}"
    if text.lower().startswith(("unknown command 'hgetall'", "unknown command `hgetall`", "unknown command 'select'")):
        return "it seems to be a sentinel, so the URL needs the scheme redis+sentinel:// and the primary's name"
    if was_reached:
        return text
    if location.uses_tls and (not str(error) or "WRONG_VERSION_NUMBER" in text):
        return f"{text} (if the server has no TLS, begin the URL with redis, not rediss)"
    if not location.uses_tls and ("reset by peer" in text or "closed by server" in text):
        return f"{text} (if the server wants TLS, begin the URL with rediss)"
    return text
