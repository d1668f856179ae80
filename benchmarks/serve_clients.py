"""Holds `ramet serve` under many concurrent clients: the real openai client, half of them streaming.

python benchmarks/serve_clients.py [--clients 256] [--requests 2]
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from statistics import median

import openai
from side_by_side import MODEL

KEY = "benchmark"
NEW_TOKENS = 16


async def ask(client: openai.AsyncOpenAI, number: int) -> tuple[int, float]:
    """The reply's tokens, and its seconds."""
    started = time.monotonic()
    messages = [{"role": "user", "content": f"Tell me a story about the number {number}."}]
    request = {"model": MODEL, "messages": messages, "max_tokens": NEW_TOKENS}
    if number % 2:
        stream = await client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        answer = [chunk async for chunk in stream][-1]
    else:
        answer = await client.chat.completions.create(**request)
    return answer.usage.completion_tokens, time.monotonic() - started


async def load(url: str, clients: int, requests: int) -> None:
    async def one_client(number: int) -> list:
        asked = (ask(client, number + clients * turn) for turn in range(requests))
        return [(await asyncio.gather(request, return_exceptions=True))[0] for request in asked]

    async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
        started = time.monotonic()
        outcomes = [one for own in await asyncio.gather(*map(one_client, range(clients))) for one in own]
    failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if failures:
        raise SystemExit(f"{len(failures)} of {len(outcomes)} requests failed. The first: {failures[0]!r}")
    tokens, seconds = zip(*outcomes, strict=True)
    print(
        f"{clients} clients, {len(outcomes)} requests, none failed; {sum(tokens) / (time.monotonic() - started):.0f}"
        f" new tokens a second; a request takes {median(seconds):.1f} s at the median, and {max(seconds):.1f} s at most"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=2, help="of each client, one after the other")
    args = parser.parse_args()
    command = [sys.executable, "-m", "ramet", "serve", "--model.name", MODEL]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"RAMET_API_KEY": KEY}
    ) as server:
        try:
            asyncio.run(load(server.stdout.readline().split()[-1], args.clients, args.requests))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
