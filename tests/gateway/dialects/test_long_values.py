"""A value that is read a slice at a time gives what it would whole."""

import base64
import random
import zlib

import pytest

from cachewall.dialects import long_base64
from cachewall.dialects.byte_classes import class_table, positions
from cachewall.dialects.media import MediaPart, size_of
from cachewall.dialects.reasoning_state import ReasoningState
from cachewall.dialects.token_estimates import estimate_tokens
from cachewall.walls.slices import SLICE_LENGTH


@pytest.mark.parametrize("before_the_cut", range(20))
def test_token_estimates_do_not_depend_on_where_a_slice_ends(before_the_cut):
    word = "strngthsAAAbcdfé        1,a.b漢字"
    filler = "\n" * (SLICE_LENGTH - 2 * before_the_cut)
    assert estimate_tokens(filler + word + "\n" * 30) == estimate_tokens("\n" * 30 + word + filler)


@pytest.mark.parametrize("length", [0, 1, 400, 401, 1003])
def test_short_and_long_texts_have_each_byte_in_its_classes(length):
    rng = random.Random(length)
    classes = [rng.randbytes(100) for _ in range(8)]
    data = rng.randbytes(length)
    found, every_byte, width = positions(data, class_table(classes))
    for members, bits in zip([*classes, data], [*found, every_byte], strict=True):
        assert bits == sum(1 << (index * width) for index, byte in enumerate(data) if byte in members)


@pytest.mark.parametrize("before_the_cut", range(10))
@pytest.mark.parametrize("characters", ["QUJDREVG", "QUJD\nRA==", "QUJDRA=\n=", "QUJDREU="])
def test_base64_is_decoded_across_slices(characters, before_the_cut):
    value = " " * (SLICE_LENGTH - before_the_cut) + characters + " " * SLICE_LENGTH
    assert long_base64.decode(value) == base64.b64decode(characters)


@pytest.mark.parametrize("before_the_cut", range(13))
def test_a_page_of_a_pdf_counts_once_across_slices(before_the_cut):
    def hosted_tokens(pdf):
        return size_of(MediaPart("file", "data:application/pdf;base64," + base64.b64encode(pdf).decode())).hosted

    filler = b"." * (SLICE_LENGTH - before_the_cut)
    pages = b"/Type /Page /Type /Pages /Type/Page "
    assert hosted_tokens(filler + pages) == hosted_tokens(pages) == 6000


def test_long_reasoning_is_packed_and_unpacked():
    text = "a" + "😀" * SLICE_LENGTH + base64.b64encode(random.Random(0).randbytes(4 * SLICE_LENGTH)).decode()
    state = ReasoningState(is_plain=False)
    assert state.unpack(state.pack(text)) == text


def test_packed_reasoning_that_grows_too_much_is_refused():
    value = "sglang-reasoning-v1." + base64.urlsafe_b64encode(zlib.compress(bytes(5 * 1024 * 1024))).decode()
    state = ReasoningState(is_plain=False)
    assert len(state.unpack(value)) == 5 * 1024 * 1024
    with pytest.raises(ValueError, match="more than"):
        state.unpack(value)
