"""Completions as they grow, and server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ramet.chat.renderer import Renderer
from ramet.env.openai_format import Json
from ramet.records import Completion, Request
from ramet.sample.embedded import EmbeddedSampler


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

    def note(index: int, completion: Completion, finished: bool = False) -> None:
        if completion.token_ids or finished:
            unread[index] = completion, len(completion.token_ids), finished
            changed.set()

    async def run(index: int, request: Request) -> None:
        note(index, (await sampler.run(request, partial(note, index))).completion, finished=True)

    running, given = (
        {index: asyncio.create_task(run(index, one)) for index, one in enumerate(requests)},
        [0] * len(requests),
    )
    try:
        while running:
            await changed.wait()
            changed.clear()
            for index in list(unread):
                completion, length, finished = unread.pop(index)
                if finished:
                    del running[index]
                new, given[index] = slice(given[index], length), length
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
        async def events() -> AsyncGenerator[str]:
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
            yield "data: [DONE]\n\n"

        super().__init__(events(), media_type="text/event-stream")
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            await super().__call__(scope, receive, send)
