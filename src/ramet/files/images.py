"""An image, from the forms that users give to the one that travels: a data URL, in OpenAI's content part."""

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

PART_TYPES = "image", "image_url", "input_image"
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
MAX_BYTES = 2**25
MAX_PIXELS = 2**26
FETCH_SECONDS = 60
THUMBNAIL_SIDE = 512


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def image_source(part: Mapping[str, Any]) -> Any:
    """What the part names: a path, a URL, a PIL image or bytes. None if it only marks a place."""
    source = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
    return plain_source(source)


def plain_source(source: Any) -> Any:
    """Out of OpenAI's wrapper, or that of `datasets`."""
    if isinstance(source, Mapping):
        return source.get("url") or source.get("bytes") or source.get("path")
    return source


def image_part(source: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": source}}


def image_sources(messages: list[Message]) -> list[Any]:
    contents = (message.get("content") for message in messages)
    return [
        image_source(part) for parts in contents if isinstance(parts, list) for part in parts if is_image_part(part)
    ]


def with_data_urls(messages: list[Message], follow_redirects: bool = True) -> list[Message]:
    """It may read files and fetch URLs, so the messages must be the user's own."""

    def resolved(parts: list[Any]) -> list[Any]:
        return [
            image_part(data_url(image_source(part), follow_redirects)) if is_image_part(part) else part
            for part in parts
        ]

    return [m | {"content": resolved(m["content"])} if isinstance(m.get("content"), list) else m for m in messages]


def is_web_url(source: Any) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_data_url(source: Any) -> bool:
    return isinstance(source, str) and source.startswith("data:")


def data_url(source: Any, follow_redirects: bool = True) -> str:
    if is_data_url(source):
        return source
    if is_web_url(source):
        content = _fetch(source, follow_redirects)
    elif isinstance(source, str | Path):
        content = _read(Path(source))
    elif isinstance(source, bytes):
        content = source
    elif hasattr(source, "getbands"):
        file = io.BytesIO()
        (source if source.mode in ("RGB", "RGBA", "L", "P") else source.convert("RGB")).save(file, "PNG")
        content = file.getvalue()
    else:
        raise UserError(f"An image must be a path, a URL, a PIL image or bytes, and not {type(source).__name__}.")
    kind = _open(content, f"The image {source}" if isinstance(source, str | Path) else "An image").get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def decode_image(url: str) -> "PIL.Image.Image":
    """Upright and in RGB, on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        content = base64.b64decode(url.partition(";base64,")[2])
        image = ImageOps.exif_transpose(_open(content, "The image in a data URL")).convert("RGBA")
    except (binascii.Error, OSError, ValueError, SyntaxError) as error:
        raise UserError(f"The image in a data URL is damaged: {error}.") from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@lru_cache(maxsize=32)  # a group's siblings show the same image
def thumbnail(url: str) -> str:
    image, file = decode_image(url), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "JPEG")
    return data_url(file.getvalue())


def _open(content: bytes, what: str) -> Any:
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        image = None
    except OSError:
        raise UserError(f"{what} is none of {', '.join(FORMATS)}.") from None
    if image is None or image.width * image.height > MAX_PIXELS:
        raise UserError(f"{what} has more than {MAX_PIXELS:,} pixels.")
    return image


def _read(file: Path) -> bytes:
    try:
        with file.expanduser().open("rb") as stream:
            return _within_the_limit(stream.read(MAX_BYTES + 1), file)
    except (OSError, ValueError) as error:
        raise UserError(f"The image {str(file)[:200]} cannot be read: {getattr(error, 'strerror', error)}.") from None


def _fetch(url: str, follow_redirects: bool) -> bytes:
    import httpx

    content = b""
    try:
        with httpx.stream("GET", url, timeout=FETCH_SECONDS, follow_redirects=follow_redirects) as response:
            if not response.is_success:
                raise UserError(f"The image {url} cannot be fetched: the answer is {response.status_code}.")
            for chunk in response.iter_bytes(2**20):
                content = _within_the_limit(content + chunk, url)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"The image {url} cannot be fetched: {type(error).__name__}.") from None
    return content


def _within_the_limit(content: bytes, source: object) -> bytes:
    if len(content) > MAX_BYTES:
        raise UserError(f"The image {source} is larger than {MAX_BYTES >> 20} MiB.")
    return content
