"""Reads and writes the JSON bodies of a server, so that one large body does not stall the other requests.

A request's body is refused as soon as it passes a limit, before it is parsed. A response is encoded and sent piece by
piece. Long work either yields to the event loop now and then (`paced`), or runs on a thread (`on_a_thread`).
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, ValidationError

from ramet.web.serving import ApiError

T = TypeVar("T")
Schema = TypeVar("Schema", bound=BaseModel)

FailFastList = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at its first bad item. A plain `list` would build an error for every bad item."""

MAX_BODY_BYTES = 2**24
MAX_VALUES = 1_500_000
MAX_STRUCTURES = 125_000
"""The limit on lists, objects and keys together. Each takes a few bytes in a body, but hundreds once it is parsed."""
SLICE_SECONDS = 0.001
"""How long paced work runs before it lets the event loop do something else."""
SMALL_BYTES = 2**14
"""Work on an input of up to this size is over sooner than a thread would hand back its result."""

_CHUNK_BYTES = 2**16
_ENCODER = json.JSONEncoder(separators=(",", ":"))
"""This encoder writes ASCII. An event stream needs that, because some clients end a line at U+2028 and the like."""
_THREADS = ThreadPoolExecutor(2, "request")
"""A request takes one thread at a time, so a large one leaves the other free. More threads would raise peak memory."""


# Sharing the event loop


async def paced(items: Iterable[T]) -> AsyncGenerator[T]:
    """Yield the items, and sleep briefly whenever making and using them has taken `SLICE_SECONDS`."""
    slice_start = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - slice_start > SLICE_SECONDS:
            # `sleep(0)` is not enough, because the model's thread needs the GIL after each tensor operation.
            await asyncio.sleep(SLICE_SECONDS)
            slice_start = time.monotonic()


async def on_a_thread(work: Callable[[], T]) -> T:
    """Run work that cannot be cut into slices on one of the server's threads."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


async def on_a_thread_if_large(size: int, work: Callable[[], T]) -> T:
    """Run `work` on a thread if its input has more than `SMALL_BYTES` bytes or characters, and directly otherwise."""
    if size > SMALL_BYTES:
        return await on_a_thread(work)
    return work()


# Reading a request


async def read_request(request: Request, schema: type[Schema]) -> Schema:
    """Read a request's body and validate it."""
    return await parse_request(await read_body(request), schema)


async def read_body(request: Request) -> bytes:
    """Read a request's body. Raise an `ApiError` as soon as it passes a limit, whatever length it declared."""
    body = bytearray()
    counter = JsonCounter()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
        async for start in paced(range(0, len(chunk), _CHUNK_BYTES)):
            counter.add(chunk[start : start + _CHUNK_BYTES])
        if counter.excess:
            raise ApiError(400, f"The request holds {counter.excess}. Send less at a time.", "request_too_large")
    return bytes(body)


class JsonCounter:
    """Counts the values and structures in JSON text, by its punctuation.

    A parser cannot enforce these limits, because it builds every value before the first one is checked.
    """

    def __init__(self) -> None:
        self._values = 0
        self._structures = 0
        self._in_string = False
        self._pending_backslash = b""

    @property
    def excess(self) -> str | None:
        """A phrase that says which limit the text has passed, or None while it is within both."""
        if self._structures > MAX_STRUCTURES:
            return f"more than {MAX_STRUCTURES:,} lists, objects and keys"
        if self._values > MAX_VALUES:
            return f"more than {MAX_VALUES:,} values"
        return None

    def add(self, chunk: bytes) -> None:
        """Count the next chunk of the text, which may be cut anywhere."""
        # Once escaped backslashes and quotes are gone, every quote begins or ends a string.
        text = (self._pending_backslash + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._pending_backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        first_part_outside = 1 if self._in_string else 0
        outside_strings = b"".join(parts[first_part_outside::2])
        quote_count = len(parts) - 1
        if quote_count % 2:
            self._in_string = not self._in_string
        self._values += outside_strings.count(b",")
        self._structures += sum(outside_strings.count(mark) for mark in (b"[", b"{", b":"))


async def parse_request(body: bytes, schema: type[Schema]) -> Schema:
    """Do what `parse_body` does, on a thread if the body is large."""
    return await on_a_thread_if_large(len(body), partial(parse_body, schema, body))


def parse_body(schema: type[Schema], body: bytes) -> Schema:
    """Validate a JSON body, or raise an `ApiError` that names its first bad field."""
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        first_error = error.errors()[0]
    # The location also holds the tags of union members. Those are phrases with a space, and no part of a field's name.
    param = ".".join(str(part) for part in first_error["loc"] if " " not in str(part)) or None
    reason = first_error["msg"].removeprefix("Value error, ")
    raise ApiError(400, f"{param or 'The body'}: {reason}.", "invalid_value", param)


# Writing a response


async def json_response(content: dict[str, Any]) -> Response:
    """Return a JSON response. Give each long list in `content` as an iterator, to send it a little at a time."""
    return await paced_response(json_pieces(content), "application/json")


async def paced_response(pieces: Iterator[str], media_type: str) -> Response:
    """Return a response whose body is the pieces. A short body is sent whole, and a long one is streamed."""
    chunks = paced_chunks(pieces)
    first_chunk = await anext(chunks)
    if len(first_chunk) < _CHUNK_BYTES:
        return Response(first_chunk, media_type=media_type)

    async def all_chunks() -> AsyncGenerator[bytes]:
        yield first_chunk
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(all_chunks(), media_type=media_type)


async def paced_chunks(pieces: Iterator[str]) -> AsyncGenerator[bytes]:
    """Join pieces into chunks. Only the last chunk is shorter than `_CHUNK_BYTES`."""
    chunk = bytearray()
    async for piece in paced(pieces):
        chunk += piece.encode()
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def json_pieces(value: Any) -> Iterator[str]:
    """Encode a value as JSON, in pieces. An iterator becomes a list, with one piece for each of its items.

    Iterators are found inside dicts and lists of dicts, but not inside another iterator.
    """
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            separator = "," if index else ""
            yield f"{separator}{_ENCODER.encode(str(key))}:"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            separator = "," if index else ""
            yield separator + _ENCODER.encode(item)
        yield "]"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from json_pieces(item)
        yield "]"
    else:
        yield _ENCODER.encode(value)


def event_pieces(content: dict[str, Any]) -> Iterator[str]:
    """Encode one server-sent event, in pieces."""
    yield "data: "
    yield from json_pieces(content)
    yield "\n\n"
