"""Measures what one large or malformed request to `ramet serve` costs the server's other clients.

    python benchmarks/fairness.py [--model NAME] [--only large|malformed]

Beside each large request, a request for 4 tokens is timed, and compared with its time on an idle server.
Each malformed request must be refused, and the report has the time and the memory that this took.
Throughout, `/health` is timed too, which shows whether the server's event loop was held up.
"""

import json
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
from common import API_KEY, MODEL, argument_parser, running_server
from measure import memory_status_bytes

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GENERATE = "/inference/v1/generate"
SMALL_REQUEST = {"prompt": "hi", "max_tokens": 4, "ignore_eos": True}
HELLO = [{"role": "user", "content": "hi"}]
TRIES = 5

LARGE_REQUESTS = {
    "256 choices": {"prompt": ["a", "b"], "n": 128, "max_tokens": 2000, "ignore_eos": True},
    "256 choices, streamed": {"prompt": ["a", "b"], "n": 128, "max_tokens": 700, "logprobs": 20, "stream": True},
    "256 long prompts": {"prompt": [[token] * 2000 for token in range(256)], "max_tokens": 1},
    "256 prompts to score": {"prompt": [[n] * 2000 for n in range(256)], "max_tokens": 0, "echo": True, "logprobs": 0},
}


def malformed_requests() -> Iterator[tuple[str, str, dict | bytes | Iterator[bytes]]]:
    """Yield the name, the route and the body of each request that the server must refuse."""
    yield "500,000 floats as a prompt", COMPLETIONS, {"prompt": [0.5] * 500_000}
    yield "a million floats in a list of prompts", COMPLETIONS, {"prompt": [[0.5] * 1_000_000]}
    yield "a million bad stop strings", COMPLETIONS, {"prompt": "a", "stop": [0] * 1_000_000}
    yield "a million bad token ids", GENERATE, {"token_ids": ["a"] * 1_000_000}
    yield "4 million empty lists", COMPLETIONS, {"prompt": [[]] * 4_000_000}
    yield "100,000 bad messages", CHAT, {"messages": [{}] * 100_000}
    yield "300,000 messages", CHAT, {"messages": [{"role": "user", "content": ""}] * 300_000}
    yield "20,000 messages", CHAT, {"messages": [{"role": "user", "content": ""}] * 20_000}
    yield "100,000 bad tools", CHAT, {"messages": HELLO, "tools": [{}] * 100_000}
    yield "100,000 unknown keys", CHAT, dict.fromkeys(map(str, range(100_000)), 0)
    yield "lists 100,000 deep", CHAT, b'{"messages": ' + b"[" * 100_000
    yield "a number of 4 million digits", COMPLETIONS, b'{"prompt": [' + b"9" * 4_000_000 + b"]}"
    yield "a message of 4 MB", CHAT, {"messages": [{"role": "assistant", "content": "a b " * 1_000_000}]}
    yield "a text of 4 MB to tokenize", "/tokenize", {"prompt": "a b " * 1_000_000}
    yield "256 texts of 60 kB", COMPLETIONS, {"prompt": ["a b " * 15_000] * 256}
    yield "10 million log-probabilities", COMPLETIONS, LARGE_REQUESTS["256 choices"] | {"logprobs": 20}
    yield "64 MB without a length", CHAT, (b" " * 2**20 for _ in range(64))


class Latencies(NamedTuple):
    """The seconds that each try took."""

    small_request: list[float]
    health: list[float]


def seconds_of(send: Callable[[], httpx.Response]) -> float:
    started = time.monotonic()
    send().raise_for_status()
    return time.monotonic() - started


def probe(client: httpx.Client) -> Latencies:
    latencies = Latencies([], [])
    for _ in range(TRIES):
        time.sleep(0.15)  # This pause lets a large request take the engine over.
        latencies.health.append(seconds_of(lambda: client.get("/health")))
        latencies.small_request.append(seconds_of(lambda: client.post(COMPLETIONS, json=SMALL_REQUEST)))
    return latencies


def send_without_waiting(client: httpx.Client, body: dict) -> socket.socket:
    """Send a request to the client's server, and return its connection. Closing that cancels the request."""
    content = json.dumps(body).encode()
    head = [
        f"POST {COMPLETIONS} HTTP/1.1",
        "Host: x",
        f"Authorization: Bearer {API_KEY}",
        f"Content-Length: {len(content)}",
    ]
    connection = socket.create_connection((client.base_url.host, client.base_url.port))
    connection.sendall("\r\n".join(head).encode() + b"\r\n\r\n" + content)
    return connection


def measure_large(client: httpx.Client) -> None:
    probe(client)  # This is a warm-up.
    alone = median(probe(client).small_request)
    print(f"A small request alone takes {alone:.3f} s.")
    for name, body in LARGE_REQUESTS.items():
        with send_without_waiting(client, body):
            latencies = probe(client)
        slowdowns = [seconds / alone for seconds in latencies.small_request]
        print(
            f"Beside {name}: {median(slowdowns):.1f} times that at the median, and {max(slowdowns):.1f} at worst;"
            f" /health within {max(latencies.health):.3f} s."
        )


def measure_malformed(client: httpx.Client, pid: int) -> None:
    print(f"The server holds {memory_status_bytes(pid, 'VmRSS') // 2**20} MiB.")
    for name, route, body in malformed_requests():
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets the peak of the resident memory.
        health_seconds = []
        started = time.monotonic()
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(client.post, route, content=content)
            while not health_seconds or not sending.done():
                health_seconds.append(seconds_of(lambda: client.get("/health")))
                time.sleep(0.005)
        seconds = time.monotonic() - started
        response = sending.result()
        if not response.is_client_error:
            raise SystemExit(f"{name} got {response.status_code}: {response.text[:200]}")
        peak_mebibytes = memory_status_bytes(pid, "VmHWM") // 2**20
        print(
            f"{name}: {response.status_code} in {seconds:.2f} s, at a peak of {peak_mebibytes} MiB;"
            f" /health within {max(health_seconds):.3f} s."
        )
        print(f"    {response.json()['error']['message']}")
    client.post(COMPLETIONS, json=SMALL_REQUEST).raise_for_status()  # The server must still work.


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", choices=["large", "malformed"])
    args = parser.parse_args()
    with running_server(args.model) as server:
        root = server.base_url.removesuffix("/v1")
        headers = {"Authorization": f"Bearer {API_KEY}"}
        with httpx.Client(base_url=root, headers=headers, timeout=60, trust_env=False) as client:
            if args.only != "large":  # These come first, while the KV cache has taken no memory.
                measure_malformed(client, server.pid)
            if args.only != "malformed":
                measure_large(client)


if __name__ == "__main__":
    main()
