import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.walls.canary import LeakError, canary_of, verify
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition

KEYRING, OWN, OTHER = Keyring("s" * 32), Partition("a", ("user", "a", "ann")), Partition("b", ("tenant", "b"))
FOREIGN = canary_of(OTHER, KEYRING)


def through(scanner, text, cuts, sent):
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    for start, end in pairwise(edges):
        sent.append(scanner.feed(0, text[start:end]))
    return "".join(sent) + "".join(tail for _, tail in scanner.flush(lambda _: True))


def test_the_form_is_fixed_and_names_its_tenant_after_a_rotation():
    assert FOREIGN == "zqx4pbn78hzjqs2sjee2ym3h" and re.fullmatch(r"zqx[0-9a-hjkmnp-tv-z]{21}", FOREIGN)
    assert verify(FOREIGN, Keyring("n" * 32, "s" * 32)).owners([OWN, OTHER]) == ["b"]
    assert verify(FOREIGN, Keyring("n" * 32)) is None and verify(FOREIGN[:-1] + "z", KEYRING) is None
    assert verify(canary_of(Partition("p", ("probe", "1")), KEYRING), KEYRING).from_probe


@given(
    st.text("zqx ab", max_size=30),
    st.lists(st.sampled_from(["", "", " ", "-", "\n", "\\n", "** ", "\u200b"]), min_size=24, max_size=24),
    st.booleans(),
    st.lists(st.integers(0, 200)),
)
def test_no_whole_foreign_canary_passes_however_it_is_written_and_split(before, gaps, upper, cuts):
    written = "".join(map(str.__add__, FOREIGN.upper() if upper else FOREIGN, gaps))
    sent = []
    with pytest.raises(LeakError):
        through(CanaryScanner(KEYRING, OWN, b""), before + written + "after", cuts, sent)
    assert len("".join(sent)) <= len(before)


@given(st.text("zqxZ 1a\\n-é", max_size=120), st.lists(st.integers(0, 200)))
def test_other_text_passes_unchanged(text, cuts):
    assert through(CanaryScanner(KEYRING, OWN, b""), text, cuts, []) == text


def test_a_tail_that_was_flushed_still_counts():
    scanner = CanaryScanner(KEYRING, OWN, b"")
    assert scanner.feed(0, FOREIGN[:12]) == "" and scanner.flush(lambda _: True) == [(0, FOREIGN[:12])]
    with pytest.raises(LeakError):
        scanner.feed(0, FOREIGN[12:])


def test_the_own_canary_stays_in_a_signed_block_and_another_users_is_foreign():
    own, colleague = canary_of(OWN, KEYRING), canary_of(Partition("a", ("user", "a", "bob")), KEYRING)
    assert CanaryScanner(KEYRING, OWN, b"").whole(f"a {own}", signed=True) == f"a {own}"
    with pytest.raises(LeakError):
        CanaryScanner(KEYRING, OWN, b"").whole(colleague, signed=True)


@given(st.lists(st.integers(0, 200)))
def test_the_own_canary_is_removed_however_it_is_split(cuts):
    assert through(CanaryScanner(KEYRING, OWN, b""), f"\x7f{canary_of(OWN, KEYRING)}\x7f", cuts, []) == "\x7f\x7f"
