import hashlib
import hmac

from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall.walls.scrub import scrub


def test_the_salt_is_an_hmac_of_the_framed_name():
    """A different derivation would empty every tenant's cache on upgrade."""
    message = b"\0\0\0\6salt/1\0\0\0\4pool\0\0\0\6tenant\0\0\0\4acme"
    expected = hmac.new(b"k" * 32, message, hashlib.sha256).hexdigest()
    assert Partition("acme", ("tenant", "acme")).salt(Keyring("k" * 32), "pool") == expected


def test_parts_cannot_run_together():
    splits = [("ab", "c"), ("a", "bc"), ("abc",), ("abc", "")]
    assert len({Keyring("k" * 32).derive("x", *parts) for parts in splits}) == len(splits)


def test_a_shortened_secret_is_still_scrubbed():
    salt = hashlib.sha256(b"x").hexdigest()
    assert scrub(f"got {salt}, or {salt[:12]}...{salt[-9:]}!", [salt]) == "got [hidden], or [hidden]...[hidden]!"
