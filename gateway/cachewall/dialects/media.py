"""Upper bounds on the tokens of images, sounds, videos and files, for upstreams that do not count them."""

import io
import math
import re
import struct
from typing import Literal, NamedTuple

import imagesize

from cachewall.dialects import long_base64
from cachewall.walls.slices import SLICE_LENGTH, slices_of
from cachewall_wire.long_job import checkpoint

MediaKind = Literal["image", "audio", "video", "file"]

UNKNOWN_TOKENS = 128_000  # for what the request only names: a remote file, or a stored object

_MAX_IMAGE_TOKENS = 16384  # Qwen-VL's default limit, the highest of the common models
_MIN_IMAGE_TOKENS = 1280  # Some models enlarge a small image to a fixed size.
_MAX_HOSTED_IMAGE_TOKENS = 4800  # Providers scale an image down.
_PATCH_PIXELS = 28
_SMALL_PATCH_PIXELS = 14
_MAX_SMALL_PATCHES = 4096  # Models with smaller patches stop sooner.
_IMAGE_HEADER_BYTES = 128 * 1024  # in which an image must give its size
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"GIF8")  # PNG, JPEG and GIF

_VIDEO_TOKENS = 32768

_AUDIO_TOKENS_PER_S = 50
_MIN_AUDIO_TOKENS = 1500
_COMPRESSED_AUDIO_BYTES_PER_S = 2000
_MAX_WAV_CHUNKS = 32
_WAV_FORMAT = struct.Struct("<10xHIIHH")

_PAGE_TOKENS = 3000
_FILE_BYTES_PER_TOKEN = 16
_PDF_PAGE = re.compile(rb"/Type\s{0,8}/Page\b")
_PDF_PAGE_BYTES = 20  # more than that pattern reads

_BASE64 = re.compile(r"[A-Za-z0-9+/=]*")


class MediaPart(NamedTuple):
    """An image, a sound, a video or a file in a request."""

    kind: MediaKind
    value: str  # a URL, or base64


class MediaSize(NamedTuple):
    """Two upper bounds on the tokens of a media part."""

    hosted: int  # what a provider is likely to make of it at most; it refuses by itself what is too long
    most: int  # what any model may make of it


class _Dimensions(NamedTuple):
    width: int
    height: int

    def patches(self, patch_pixels: int) -> int:
        """Return how many squares of that side it takes to cover the image."""
        return math.ceil(self.width / patch_pixels) * math.ceil(self.height / patch_pixels)


def size_of(part: MediaPart) -> MediaSize:
    """Return upper bounds on a part's tokens. A sound or a file whose bytes are an image counts as an image."""
    if part.kind == "video":
        return MediaSize(hosted=_VIDEO_TOKENS, most=_VIDEO_TOKENS)
    data = _decoded(part.value)
    dimensions = _image_dimensions(data)
    if part.kind == "image" or dimensions:
        tokens = _image_tokens(dimensions)
        return MediaSize(hosted=min(tokens, _MAX_HOSTED_IMAGE_TOKENS), most=tokens)
    if not data:
        return MediaSize(hosted=_PAGE_TOKENS, most=UNKNOWN_TOKENS)
    if part.kind == "audio":
        tokens = _audio_tokens(data)
        return MediaSize(hosted=tokens // 4, most=tokens)
    return _file_size(data)


def url_has_scheme(url: str, *schemes: str) -> bool:
    """Return whether a URL starts with one of `schemes`, in any case. Only its start is read, since it may be huge."""
    return url[: len("https://")].lower().startswith(schemes)


def is_base64(value: str, start: int = 0) -> bool:
    """Return whether a value has only the characters of base64, from `start` on."""
    return all(map(_BASE64.fullmatch, slices_of(value, start)))


def _decoded(value: str) -> bytes:
    """Return the bytes of a `data:` URL or of base64. A remote URL, or anything else, gives none."""
    if url_has_scheme(value, "http://", "https://"):
        return b""
    start = _after_first_comma(value) if url_has_scheme(value, "data:") else 0
    try:
        return long_base64.decode(value, start, padding=b"==")
    except ValueError:
        return b""


def _after_first_comma(value: str) -> int:
    """Return the position after the first comma, or the end if there is none."""
    for start in range(0, len(value), SLICE_LENGTH):
        checkpoint()
        comma = value.find(",", start, start + SLICE_LENGTH)
        if comma >= 0:
            return comma + 1
    return len(value)


def _image_dimensions(data: bytes) -> _Dimensions | None:
    """Read an image's size, only in the formats that models take, so that no tenant's bytes reach an XML parser."""
    is_webp = data.startswith(b"WEBP", 8)
    if not is_webp and not data.startswith(_IMAGE_SIGNATURES):
        return None
    width, height = imagesize.get(io.BytesIO(data[:_IMAGE_HEADER_BYTES]))
    if width <= 0 or height <= 0:
        return None
    return _Dimensions(width, height)


def _image_tokens(dimensions: _Dimensions | None) -> int:
    if dimensions is None:
        return _MAX_IMAGE_TOKENS
    patches = min(dimensions.patches(_PATCH_PIXELS), _MAX_IMAGE_TOKENS)
    small_patches = min(dimensions.patches(_SMALL_PATCH_PIXELS), _MAX_SMALL_PATCHES)
    return max(_MIN_IMAGE_TOKENS, patches, small_patches)


class WavRates(NamedTuple):
    """The bytes in a second of sound, as a WAV file's header gives them. Plain samples make them equal."""

    of_samples: int
    of_frames: int
    stated: int


def wav_rates(data: bytes) -> WavRates | None:
    """Return the rates of a WAV file, or None for any other file."""
    if not data.startswith(b"WAVE", 8):
        return None
    position = 12
    for _ in range(_MAX_WAV_CHUNKS):  # Editors put chunks of their own ahead of the format.
        if data.startswith(b"fmt ", position) and len(data) >= position + _WAV_FORMAT.size:
            channels, frames_per_s, stated, frame_bytes, bits = _WAV_FORMAT.unpack_from(data, position)
            of_samples = frames_per_s * channels * bits // 8
            return WavRates(of_samples=of_samples or stated, of_frames=frames_per_s * frame_bytes, stated=stated)
        size_bytes = int.from_bytes(data[position + 4 : position + 8], "little")
        position += 8 + size_bytes + size_bytes % 2
    return None


def _audio_tokens(data: bytes) -> int:
    rates = wav_rates(data)
    bytes_per_s = max(1, min(rates)) if rates else _COMPRESSED_AUDIO_BYTES_PER_S
    return _MIN_AUDIO_TOKENS + len(data) * _AUDIO_TOKENS_PER_S // bytes_per_s


def _count_pages(data: bytes) -> int:
    """Count the pages that a PDF declares in the clear. Nothing in it is decompressed."""
    pages = 0
    for start in range(0, len(data), SLICE_LENGTH):
        checkpoint()
        end = start + SLICE_LENGTH
        pages += len(_PDF_PAGE.findall(data, start, end + _PDF_PAGE_BYTES))
        pages -= len(_PDF_PAGE.findall(data, end, end + _PDF_PAGE_BYTES))  # These start in the next slice.
    return pages


def _file_size(data: bytes) -> MediaSize:
    """Go by a PDF's pages. A compressed file hides them, and may hold a token for each byte, up to a context."""
    pages = _count_pages(data)
    if pages:
        hosted = _PAGE_TOKENS * pages
    else:
        hosted = max(_PAGE_TOKENS, min(len(data) // _FILE_BYTES_PER_TOKEN, UNKNOWN_TOKENS))
    return MediaSize(hosted=hosted, most=max(hosted, min(len(data), UNKNOWN_TOKENS)))
