"""Measures the throughput and the latency of `ramet serve` under many concurrent clients.

    python benchmarks/serve_clients.py [--clients 256] [--requests 2]

The clients use the real `openai` library, and half of the requests stream. If any request fails, so does the benchmark.
"""

import asyncio
import time
from statistics import median
from typing import NamedTuple

import openai
from common import API_KEY, MODEL, argument_parser, running_server

NEW_TOKENS = 16


class Answer(NamedTuple):
    """The size of one reply, and how long its client waited for it."""

    tokens: int
    seconds: float


async def ask(client: openai.AsyncOpenAI, number: int) -> Answer:
    """Send one chat request, which streams if its number is odd."""
    started = time.monotonic()
    messages = [{"role": "user", "content": f"Tell me a story about the number {number}."}]
    request = {"model": MODEL, "messages": messages, "max_tokens": NEW_TOKENS}
    if number % 2:
        stream = await client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        chunks = [chunk async for chunk in stream]
        usage = chunks[-1].usage
    else:
        response = await client.chat.completions.create(**request)
        usage = response.usage
    return Answer(usage.completion_tokens, time.monotonic() - started)


async def measure(base_url: str, clients: int, requests_per_client: int) -> None:
    answers = []
    failures = []

    async def run_client(client_number: int) -> None:
        for turn in range(requests_per_client):
            try:
                answers.append(await ask(client, client_number + clients * turn))
            except Exception as error:
                failures.append(error)

    async with openai.AsyncOpenAI(base_url=base_url, api_key=API_KEY, max_retries=0) as client:
        started = time.monotonic()
        await asyncio.gather(*map(run_client, range(clients)))
    elapsed = time.monotonic() - started

    if failures:
        total = clients * requests_per_client
        raise SystemExit(f"{len(failures)} of {total} requests failed. The first: {failures[0]!r}")
    rate = sum(answer.tokens for answer in answers) / elapsed
    latencies = [answer.seconds for answer in answers]
    print(
        f"{clients} clients, {len(answers)} requests, none failed; {rate:.0f} new tokens a second;"
        f" a request takes {median(latencies):.1f} s at the median, and {max(latencies):.1f} s at most"
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=2, help="how many each client sends, one after the other")
    args = parser.parse_args()
    with running_server(MODEL) as server:
        asyncio.run(measure(server.base_url, args.clients, args.requests))


if __name__ == "__main__":
    main()
