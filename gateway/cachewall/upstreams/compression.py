"""Reading a compressed reply. The gateway asks for none, but a proxy or a provider may send one all the same."""

import asyncio
import zlib

from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.upstreams.transport import CLOSED_EARLY, DecodedResponse, Response, connection_broke

_ENCODINGS = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # by the stream's own header
_PIECE_BYTES = 64 * 1024  # that are expanded in one turn of the event loop


def decompressed(response: Response) -> Response:
    """Return the reply with its body as it was before any compression."""
    if response.is_compressed:
        return _DecompressedResponse(response)
    return response


class _DecompressedResponse(DecodedResponse):
    """Expands a body a piece at a time, so that its reader's limits on size hold for what comes out."""

    def __init__(self, encoded: Response) -> None:
        super().__init__(encoded)
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._compressed = b""
        self._is_inside_stream = False

    async def _decode_more(self) -> bytes:
        if self.headers["content-encoding"].lower() not in _ENCODINGS:
            raise malformed_reply().because("its reply has a content encoding other than gzip or deflate")
        while True:
            await asyncio.sleep(0)  # A few bytes can expand for a long time, with no wait for the network.
            if data := self._expand():
                return data
            if self._compressed:
                continue
            self._compressed = await self._encoded.chunk()
            if not self._compressed:
                if self._is_inside_stream:
                    raise connection_broke(CLOSED_EARLY)
                return b""

    def _expand(self) -> bytes:
        """Return the next piece of what has been read so far, which may be empty."""
        if self._compressed:
            self._is_inside_stream = True
        try:
            data = self._inflater.decompress(self._compressed, _PIECE_BYTES)
        except zlib.error:
            raise malformed_reply().because("its reply is not compressed as its header says") from None
        self._compressed = self._inflater.unconsumed_tail
        if self._inflater.eof:  # Another stream may follow.
            self._compressed = self._inflater.unused_data
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            self._is_inside_stream = False
        return data
