"""Finds, loads and decodes the images in chat messages.

A message's content may be a list of *parts*, each a text or an image. An image part names its *source*: a path, a web
URL, a data URL, bytes or a PIL image. Before a message is rendered or sent to another process, every source is turned
into a data URL in OpenAI's form, `{"type": "image_url", "image_url": {"url": "data:..."}}`.

Pillow and httpx are imported only when they are needed, so that workers without images start quickly.
"""

import base64
import binascii
import io
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ramet.errors import UserError
from ramet.rollouts import Message

if TYPE_CHECKING:
    import PIL.Image

PART_TYPES = ("image", "image_url", "input_image")
"""These are the values of `type` with which transformers and OpenAI's APIs mark an image part."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_BYTES = 2**25
MAX_PIXELS = 2**26
FETCH_SECONDS = 60
THUMBNAIL_SIDE = 512


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def is_web_url(source: Any) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_data_url(source: Any) -> bool:
    return isinstance(source, str) and source.startswith("data:")


def is_pil_image(source: Any) -> bool:
    """Tell whether `source` is a PIL image, without importing Pillow."""
    return hasattr(source, "getbands")


def image_part(source: Any) -> dict[str, Any]:
    """Return a content part, in OpenAI's form, for the image at `source`."""
    return {"type": "image_url", "image_url": {"url": source}}


def image_source(part: Mapping[str, Any]) -> Any:
    """Return the source that an image part names, or None if the part is only a placeholder."""
    for key in ("image", "image_url", "url", "path"):
        if part.get(key) is not None:
            return unwrap_source(part[key])
    return None


def unwrap_source(source: Any) -> Any:
    """Take a source out of OpenAI's `{"url": ...}`, or out of the `{"bytes": ..., "path": ...}` of `datasets`."""
    if isinstance(source, Mapping):
        return source.get("url") or source.get("bytes") or source.get("path")
    return source


def image_sources(messages: list[Message]) -> list[Any]:
    """Return the source of every image part in `messages`, in order."""
    sources: list[Any] = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            sources.extend(image_source(part) for part in content if is_image_part(part))
    return sources


def with_data_urls(messages: list[Message], follow_redirects: bool = True) -> list[Message]:
    """Return `messages` with every image loaded into a data URL.

    This reads any file and fetches any URL that a message names, so the caller must trust or check the sources.
    """

    def load(part: Any) -> Any:
        if not is_image_part(part):
            return part
        return image_part(data_url(image_source(part), follow_redirects))

    loaded = []
    for message in messages:
        if isinstance(message.get("content"), list):
            message = message | {"content": [load(part) for part in message["content"]]}
        loaded.append(message)
    return loaded


def data_url(source: Any, follow_redirects: bool = True) -> str:
    """Load an image from any kind of source, check its format and size, and return it as a data URL."""
    if is_data_url(source):
        return source
    if is_web_url(source):
        content = _fetch(source, follow_redirects)
    elif isinstance(source, str | Path):
        content = _read_file(Path(source))
    elif isinstance(source, bytes):
        content = source
    elif is_pil_image(source):
        content = _encode_png(source)
    else:
        raise UserError(f"An image must be a path, a URL, a PIL image or bytes, and not {type(source).__name__}.")
    subject = f"The image {source}" if isinstance(source, str | Path) else "An image"
    media_type = _open_image(content, subject).get_format_mimetype()
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def decode_image(url: str) -> "PIL.Image.Image":
    """Decode a data URL into an RGB image, rotated as its EXIF data says. Transparent areas become white."""
    from PIL import Image, ImageOps

    try:
        content = base64.b64decode(url.partition(";base64,")[2])
        stored = _open_image(content, "The image in a data URL")
        image = ImageOps.exif_transpose(stored).convert("RGBA")
    except (binascii.Error, OSError, ValueError, SyntaxError) as error:
        raise UserError(f"The image in a data URL is damaged: {error}.") from None
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image).convert("RGB")


@lru_cache(maxsize=32)  # The episodes of a group show the same image.
def thumbnail(url: str) -> str:
    """Return a small JPEG copy of the image in a data URL, as another data URL."""
    image = decode_image(url)
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG")
    return data_url(buffer.getvalue())


def _encode_png(image: "PIL.Image.Image") -> bytes:
    if image.mode not in ("RGB", "RGBA", "L", "P"):
        image = image.convert("RGB")
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _open_image(content: bytes, subject: str) -> Any:
    """Check an image's format and size, without decoding its pixels. An error message starts with `subject`."""
    from PIL import Image

    too_large = f"{subject} has more than {MAX_PIXELS:,} pixels."
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except OSError:
        raise UserError(f"{subject} is none of {', '.join(FORMATS)}. Save it in one of these formats.") from None
    if image.width * image.height > MAX_PIXELS:
        raise UserError(too_large)
    return image


def _read_file(file: Path) -> bytes:
    try:
        with file.expanduser().open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UserError(f"The image {str(file)[:200]} cannot be read: {reason}.") from None
    _check_size(content, file)
    return content


def _fetch(url: str, follow_redirects: bool) -> bytes:
    import httpx

    content = b""
    try:
        with httpx.stream("GET", url, timeout=FETCH_SECONDS, follow_redirects=follow_redirects) as response:
            if not response.is_success:
                raise UserError(f"The image {url} cannot be fetched: the answer is {response.status_code}.")
            for chunk in response.iter_bytes(2**20):
                content += chunk
                _check_size(content, url)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"The image {url} cannot be fetched: {type(error).__name__}.") from None
    return content


def _check_size(content: bytes, source: object) -> None:
    if len(content) > MAX_BYTES:
        raise UserError(f"The image {source} is larger than {MAX_BYTES // 2**20} MiB.")
