"""Upper bounds on the tokens of images, sounds, videos and files, for upstreams that do not count them."""

import base64
import io
import math
import re
from typing import Literal, NamedTuple

import imagesize

MediaKind = Literal["image", "audio", "video", "file"]

_MOST_IMAGE_TOKENS = 16384  # Qwen-VL's default limit, the highest of the common models
_LEAST_IMAGE_TOKENS = 1280  # Some models enlarge a small image to a fixed size.
_PATCH_PIXELS = 28
_TILED_PATCH_PIXELS, _MOST_TILED_TOKENS = 14, 4096  # Models with smaller patches stop sooner.
_HOSTED_IMAGE_TOKENS = 4800  # Providers scale an image down.
_PAGE_TOKENS = 3000
_VIDEO_TOKENS = 32768
_AUDIO_TOKENS_PER_S, _LEAST_AUDIO_TOKENS, _COMPRESSED_BYTES_PER_S = 50, 1500, 2000
_HEAD_BYTES = 128 * 1024  # in which an image must give its size
_PAGE = re.compile(rb"/Type\s{0,8}/Page\b")

UNKNOWN_TOKENS = 128_000  # for what the request only names: a remote file, or a stored object


class MediaPart(NamedTuple):
    kind: MediaKind
    value: str  # a URL, or base64


class MediaSize(NamedTuple):
    hosted: int  # what a provider is likely to make of it at most; it refuses by itself what is too long
    most: int  # what any model may make of it


def size_of(part: MediaPart) -> MediaSize:
    data = _bytes_of(part.value)
    if part.kind == "video":
        return MediaSize(_VIDEO_TOKENS, _VIDEO_TOKENS)
    if part.kind == "image" or _dimensions(data):
        tokens = _image_tokens(data)
        return MediaSize(min(tokens, _HOSTED_IMAGE_TOKENS), tokens)
    if not data:
        return MediaSize(_PAGE_TOKENS, UNKNOWN_TOKENS)
    if part.kind == "audio":
        tokens = _audio_tokens(data)
        return MediaSize(tokens // 4, tokens)
    # A compressed file hides its pages, and may hold a token of text for each of its bytes, up to a context.
    tokens = _PAGE_TOKENS * len(_PAGE.findall(data)) or max(_PAGE_TOKENS, min(len(data) // 16, UNKNOWN_TOKENS))
    return MediaSize(tokens, max(tokens, min(len(data), UNKNOWN_TOKENS)))


def _bytes_of(value: str) -> bytes:
    """Nothing for a remote URL, or for what is not base64."""
    if value[:8].lower().startswith(("http://", "https://")):
        return b""
    if value[:5].lower() == "data:":
        value = value.partition(",")[2]
    try:
        return base64.b64decode(value + "==")
    except ValueError:
        return b""


def _dimensions(data: bytes) -> tuple[int, int] | None:
    """Only of the formats that models take, so that no tenant's bytes reach the library's XML parser."""
    if not data.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8")) and data[8:12] != b"WEBP":
        return None
    width, height = imagesize.get(io.BytesIO(data[:_HEAD_BYTES]))
    return (width, height) if width > 0 and height > 0 else None


def _image_tokens(data: bytes) -> int:
    if (dimensions := _dimensions(data)) is None:
        return _MOST_IMAGE_TOKENS
    width, height = dimensions
    patches = math.ceil(width / _PATCH_PIXELS) * math.ceil(height / _PATCH_PIXELS)
    tiled = math.ceil(width / _TILED_PATCH_PIXELS) * math.ceil(height / _TILED_PATCH_PIXELS)
    return max(_LEAST_IMAGE_TOKENS, min(patches, _MOST_IMAGE_TOKENS), min(tiled, _MOST_TILED_TOKENS))


def _audio_tokens(data: bytes) -> int:
    bytes_per_second = _COMPRESSED_BYTES_PER_S
    if data[8:16] == b"WAVEfmt ":
        sample_rate = int.from_bytes(data[24:28], "little")
        frame_bytes = int.from_bytes(data[32:34], "little")
        bytes_per_second = max(1, min(sample_rate * frame_bytes, int.from_bytes(data[28:32], "little")))
    return _LEAST_AUDIO_TOKENS + len(data) * _AUDIO_TOKENS_PER_S // bytes_per_second
