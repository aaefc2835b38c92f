import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.walls.canary import LeakError, canary_of, verify
from cachewall.walls.canary_scanner import (
    MAX_CANDIDATES,
    MAX_CHANNELS,
    MAX_HOLDING_CHANNELS,
    MAX_REQUEST_CANDIDATES,
    CanaryScanner,
    ScanLimitError,
)
from cachewall.walls.canary_text import SCAN_SLICE_LENGTH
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


@pytest.mark.parametrize("gap", ["", "\\n", "\\n" * 32])
@pytest.mark.parametrize("before_the_cut", [0, 1, 2, 3, 23, 24])
def test_a_canary_is_found_across_the_slices_of_a_long_text(gap, before_the_cut):
    before = "." * (SCAN_SLICE_LENGTH - before_the_cut)
    own = gap.join(canary_of(OWN, KEYRING))
    assert CanaryScanner(KEYRING, OWN, b"").whole(f"{before}{own}!{before}") == f"{before}!{before}"
    text = before + gap.join(FOREIGN)
    with pytest.raises(LeakError):
        CanaryScanner(KEYRING, OWN, b"").whole(text)
    with pytest.raises(LeakError):
        CanaryScanner(KEYRING, OWN, b"").check(text.encode())
    assert CanaryScanner(KEYRING, OWN, text.encode()).whole(FOREIGN) == FOREIGN


def near_canaries(count):
    return " ".join(f"{FOREIGN[:4]}{number:020}" for number in range(count))


def test_a_reply_with_too_many_different_near_canaries_is_stopped():
    scanner = CanaryScanner(KEYRING, OWN, b"")
    text = near_canaries(MAX_CANDIDATES)
    assert scanner.whole(text) == text and scanner.whole(text) == text
    with pytest.raises(ScanLimitError, match="look like canaries"):
        scanner.whole(FOREIGN)


def test_starts_of_canaries_neither_stop_a_reply_nor_hide_a_leak():
    text = "zqx" * 5000 + FOREIGN[:4] * 5000
    assert CanaryScanner(KEYRING, OWN, b"").whole(text) == text
    with pytest.raises(LeakError):
        CanaryScanner(KEYRING, OWN, b"").whole(text + FOREIGN + text)


def test_a_request_too_full_of_near_canaries_to_tell_an_echo_stops_the_reply_without_an_alarm():
    scanner = CanaryScanner(KEYRING, OWN, f"{near_canaries(2 * MAX_REQUEST_CANDIDATES)} {FOREIGN}".encode())
    with pytest.raises(ScanLimitError, match="its request"):
        scanner.whole(FOREIGN)
    assert scanner.leaked is None


@pytest.mark.parametrize(("limit", "flushes"), [(MAX_HOLDING_CHANNELS, False), (MAX_CHANNELS, True)])
def test_the_channels_of_a_reply_are_bounded(limit, flushes):
    scanner = CanaryScanner(KEYRING, OWN, b"")
    for channel in range(limit):
        assert scanner.feed(channel, "z") == ""
        if flushes:
            assert scanner.flush(lambda _: True) == [(channel, "z")]
    with pytest.raises(ScanLimitError):
        scanner.feed(limit, "z")
