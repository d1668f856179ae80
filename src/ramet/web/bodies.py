"""Long work for one request, done so that the event loop goes on answering the others.

JSON bodies: reading a request's at a bounded cost, and writing a response's piece by piece.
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

SLICE_SECONDS = 0.001
SMALL_BYTES = 2**14
"""Work on an input of this size is over sooner than a thread would hand back its result."""

# A request takes one thread at a time, so a large one leaves the other free. More would multiply the peak of memory.
_THREADS = ThreadPoolExecutor(2, "request")


async def paced(items: Iterable[T]) -> AsyncGenerator[T]:
    """Yield the items, and rest after each slice of the time that it takes to make and use them."""
    started = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - started > SLICE_SECONDS:
            # A real sleep, because the device's thread needs the interpreter's lock after each tensor operation.
            await asyncio.sleep(SLICE_SECONDS)
            started = time.monotonic()


async def on_a_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


async def on_a_thread_if_large(size: int, work: Callable[[], T]) -> T:
    """Run work that cannot be cut into slices. `size` is the number of bytes or characters that it reads."""
    return await on_a_thread(work) if size > SMALL_BYTES else work()


Schema = TypeVar("Schema", bound=BaseModel)

MAX_BODY_BYTES = 2**24
MAX_VALUES = 1_500_000
MAX_STRUCTURES = 125_000
"""Lists, objects and keys together. Each takes a few bytes in a body, and hundreds once it is parsed."""
_CHUNK_BYTES = 2**16
_ENCODER = json.JSONEncoder(separators=(",", ":"))
"""It writes ASCII, which a stream needs: some clients end a line at U+2028 and its kin."""

Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that is refused at its first bad item. A plain `list` would build an error for every one."""


async def read_request(request: Request, schema: type[Schema]) -> Schema:
    return await parse_request(await read_body(request), schema)


async def read_body(request: Request) -> bytes:
    """Stop at the chunk that takes the body past a limit, whatever length it declared."""
    body = bytearray()
    census = Census()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
        async for start in paced(range(0, len(chunk), _CHUNK_BYTES)):
            census.add(chunk[start : start + _CHUNK_BYTES])
        if census.excess:
            raise ApiError(400, f"The request holds {census.excess}. Send less at a time.", "request_too_large")
    return bytes(body)


class Census:
    """Counts what JSON text holds, without parsing it: a parser builds every value before it checks the first."""

    def __init__(self) -> None:
        self._values = 0
        self._structures = 0
        self._in_string = False
        self._open_escape = b""

    @property
    def excess(self) -> str | None:
        """Say which limit the text is past, if any."""
        if self._structures > MAX_STRUCTURES:
            return f"more than {MAX_STRUCTURES:,} lists, objects and keys"
        return f"more than {MAX_VALUES:,} values" if self._values > MAX_VALUES else None

    def add(self, chunk: bytes) -> None:
        text = (self._open_escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside_strings = b"".join(parts[int(self._in_string) :: 2])
        self._in_string ^= len(parts) % 2 == 0
        self._values += outside_strings.count(b",")
        self._structures += sum(map(outside_strings.count, b"[{:"))


async def parse_request(body: bytes, schema: type[Schema]) -> Schema:
    return await on_a_thread_if_large(len(body), partial(parse_body, schema, body))


def parse_body(schema: type[Schema], body: bytes) -> Schema:
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
    # A union's member is tagged with a phrase, which is no part of the field's name.
    param = ".".join(str(part) for part in fault["loc"] if " " not in str(part)) or None
    why = fault["msg"].removeprefix("Value error, ")
    raise ApiError(400, f"{param or 'The body'}: {why}.", "invalid_value", param)


async def json_response(content: dict[str, Any]) -> Response:
    """Give a long list in `content` as an iterator. Its items are then made, encoded and sent a few at a time."""
    return await paced_response(json_pieces(content), "application/json")


async def paced_response(pieces: Iterator[str], media_type: str) -> Response:
    chunks = paced_chunks(pieces)
    first = await anext(chunks)
    if len(first) < _CHUNK_BYTES:
        return Response(first, media_type=media_type)

    async def whole() -> AsyncGenerator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(whole(), media_type=media_type)


async def paced_chunks(pieces: Iterator[str]) -> AsyncGenerator[bytes]:
    """Join pieces into chunks, of which only the last is shorter than `_CHUNK_BYTES`."""
    chunk = bytearray()
    async for piece in paced(pieces):
        chunk += piece.encode()
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def json_pieces(value: Any) -> Iterator[str]:
    """Encode a value in pieces. An iterator becomes a list, with a piece for each of its items."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield ("," if index else "") + _ENCODER.encode(str(key)) + ":"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ("," if index else "") + _ENCODER.encode(item)
        yield "]"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from json_pieces(item)
        yield "]"
    else:
        yield _ENCODER.encode(value)


def event_pieces(content: dict[str, Any]) -> Iterator[str]:
    """Encode one server-sent event in pieces."""
    yield "data: "
    yield from json_pieces(content)
    yield "\n\n"
