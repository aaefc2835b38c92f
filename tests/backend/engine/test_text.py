from hypothesis import given
from hypothesis import strategies as st

from cachewall_backend.engine.text import TextStream


@given(st.text("abé😀", max_size=12), st.text("abé😀", min_size=1, max_size=3), st.integers(1, 4))
def test_text_ends_before_the_stop_string_however_its_bytes_arrive(text, stop, size):
    stream, data, sent = TextStream((stop,)), text.encode(), ""
    for at in range(0, len(data), size):
        sent += stream.push(data[at : at + size], last=at + size >= len(data))
        if stream.stopped:
            break
    assert (sent, stream.stopped) == (text.partition(stop)[0], stop in text)
