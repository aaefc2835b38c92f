"""The keyed checksum of a piece of KV. It is a GMAC, which is many times quicker than SHA-256."""

from collections.abc import Iterator

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_PART_BYTES = 4 * 2**20
_NONCE = bytes(12)
_HIGH_PRIORITY = -1  # torch reuses its streams, and one of ordinary priority may be a channel's, waiting for a peer.


def checksum_of(values: Tensor, key: bytes) -> bytes:
    """Return the GMAC of a tensor's bytes. The nonce is fixed, so each key must be used for one piece only."""
    mac = Cipher(algorithms.AES(key), modes.GCM(_NONCE)).encryptor()
    parts = values.view(torch.uint8).flatten().split(_PART_BYTES)
    host_parts = parts if values.is_cpu else _through_pinned_memory(parts)
    for part in host_parts:
        mac.authenticate_additional_data(part.numpy().data)
    mac.finalize()
    return mac.tag


def _through_pinned_memory(parts: tuple[Tensor, ...]) -> Iterator[Tensor]:
    """Copy each part from the GPU to one buffer in turn, and zero that at the end.

    The copies have a stream of their own, so they wait for the steps only once, and no step waits for them.
    """
    device = parts[0].device
    stream = torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
    stream.wait_stream(torch.cuda.default_stream(device))
    buffer = torch.empty(_PART_BYTES, dtype=torch.uint8, pin_memory=True)
    try:
        for part in parts:
            on_host = buffer[: len(part)]
            with torch.cuda.stream(stream):
                on_host.copy_(part)
            yield on_host
    finally:
        buffer.zero_()
