"""Opening a server's socket."""

import pytest

from cachewall_wire.server import ListenError, listen


@pytest.mark.parametrize("host", ["127.0..1", "x" * 64])
def test_a_malformed_host_is_refused_with_a_reason(host):
    with pytest.raises(ListenError, match="not a valid host name"):
        listen(host, 0)


def test_a_port_that_is_taken_is_refused_in_the_systems_words():
    with listen("127.0.0.1", 0) as first, pytest.raises(ListenError, match=r": Address already in use$"):
        listen(*first.getsockname())
