"""Where a wall rests on a private part of a library, its absence stops the start."""

import pytest
import tokenizers
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cachewall_wire import tokenizer
from cachewall_wire.errors import UnsupportedLibraryError
from cachewall_wire.selfcheck import check_uvicorn


def test_a_protocol_that_has_lost_a_hook(monkeypatch):
    uvloop.run(check_uvicorn())
    monkeypatch.delattr(HttpToolsProtocol, "on_body")
    with pytest.raises(UnsupportedLibraryError, match=r"uvicorn.*on_body"):
        uvloop.run(check_uvicorn())


def test_a_protocol_that_has_lost_an_attribute_stops_the_gateway(monkeypatch, deploy, upstream):
    start = HttpToolsProtocol.__init__

    def without_cycle(self, *args, **options):
        start(self, *args, **options)
        del self.cycle

    monkeypatch.setattr(HttpToolsProtocol, "__init__", without_cycle)
    with pytest.raises(UnsupportedLibraryError, match="uvicorn"):
        deploy(upstream.url)


def test_a_tokenizer_whose_cache_cannot_be_emptied():
    tokenizer._turn_cache_off(tokenizers.models.BPE())
    with pytest.raises(UnsupportedLibraryError, match="cache of words"):
        tokenizer._turn_cache_off(object())
