"""Streaming for the chat and completions routes: follows completions as they grow, and sends server-sent events."""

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


class Update(NamedTuple):
    """What one choice of a streamed request has gained since its previous update."""

    choice: int
    completion: Completion
    new_tokens: slice
    """The tokens that no earlier update has covered. The completion may already have grown beyond them."""
    finished: bool


async def stream_updates(sampler: EmbeddedSampler, requests: Sequence[Request]) -> AsyncGenerator[Update]:
    """Run the requests as one client, and yield their new tokens. Closing the generator cancels the requests.

    The engine never waits for the reader. A slow reader just gets several tokens in one update.
    """
    client = sampler.new_client()
    unread: dict[int, Update] = {}
    has_unread = asyncio.Event()
    yielded_tokens = [0] * len(requests)

    def record(choice: int, completion: Completion, finished: bool = False) -> None:
        new_tokens = slice(yielded_tokens[choice], len(completion.token_ids))
        # A sequence that is waiting for its turn has nothing new.
        if finished or new_tokens.stop > new_tokens.start:
            unread[choice] = Update(choice, completion, new_tokens, finished)
            has_unread.set()

    async def run(choice: int, request: Request) -> None:
        seq = await sampler.run(request, partial(record, choice), client)
        record(choice, seq.completion, finished=True)

    tasks = {choice: asyncio.create_task(run(choice, request)) for choice, request in enumerate(requests)}
    try:
        while tasks:
            await has_unread.wait()
            has_unread.clear()
            async for choice in paced(list(unread)):
                update = unread.pop(choice)
                yielded_tokens[choice] = update.new_tokens.stop
                if update.finished:
                    del tasks[choice]
                yield update
    finally:
        for task in tasks.values():
            task.cancel()


def text_so_far(renderer: Renderer, request: Request, update: Update) -> str:
    """Return the text that is safe to send. It ends before half a character, or what may become a stop string."""
    text = renderer.reply_text(request, update.completion.token_ids[: update.new_tokens.stop])
    if update.finished:
        return text
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    withheld = 0
    for stop in request.stop:
        for length in range(1, len(stop)):
            if text.endswith(stop[:length]):
                withheld = max(withheld, length)
    return text[: len(text) - withheld]


class EventStream(StreamingResponse):
    """A response of server-sent events. It always closes `chunks`, so a client that leaves frees its cache."""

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
