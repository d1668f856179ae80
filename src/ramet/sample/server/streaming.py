"""Completions as they grow, and server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ramet.chat.renderer import Renderer
from ramet.records import Completion, Request
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.web.bodies import event_pieces, paced, paced_chunks
from ramet.web.openai_format import LAST_EVENT, Json


class Growth(NamedTuple):
    choice: int
    completion: Completion
    new: slice
    """The tokens that have not been given before. The completion may have gone on beyond them."""
    finished: bool


async def growth(sampler: EmbeddedSampler, requests: Sequence[Request]) -> AsyncGenerator[Growth]:
    """A slow reader gets several tokens at a time, and holds up nobody."""
    unread: dict[int, tuple[Completion, int, bool]] = {}
    changed = asyncio.Event()
    client = sampler.new_client()

    def note(index: int, completion: Completion, finished: bool = False) -> None:
        if completion.token_ids or finished:
            unread[index] = completion, len(completion.token_ids), finished
            changed.set()

    async def run(index: int, request: Request) -> None:
        note(index, (await sampler.run(request, partial(note, index), client)).completion, finished=True)

    running = {index: asyncio.create_task(run(index, request)) for index, request in enumerate(requests)}
    given = [0] * len(requests)
    try:
        while running:
            await changed.wait()
            changed.clear()
            async for index in paced(list(unread)):
                completion, length, finished = unread.pop(index)
                if finished:
                    del running[index]
                new = slice(given[index], length)
                given[index] = length
                if finished or new.stop > new.start:  # A job that waits for its turn has nothing new.
                    yield Growth(index, completion, new, finished)
    finally:
        for task in running.values():
            task.cancel()


def text_so_far(renderer: Renderer, request: Request, grown: Growth) -> str:
    """Without half a character, or an ending that may become a stop string."""
    text = renderer.reply_text(request, grown.completion.token_ids[: grown.new.stop])
    if grown.finished:
        return text
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    held = max((size for stop in request.stop for size in range(len(stop)) if text.endswith(stop[:size])), default=0)
    return text[: len(text) - held]


class EventStream(StreamingResponse):
    """Closes its source however the response ends, so that a client that leaves frees its cache."""

    def __init__(self, chunks: AsyncGenerator[Json]) -> None:
        async def events() -> AsyncGenerator[bytes]:
            async for chunk in chunks:
                async for data in paced_chunks(event_pieces(chunk)):
                    yield data
            yield LAST_EVENT.encode()

        super().__init__(events(), media_type="text/event-stream")
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            await super().__call__(scope, receive, send)
