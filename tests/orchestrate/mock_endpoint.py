"""An OpenAI-compatible endpoint on loopback, whose answers a test scripts."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop", **message):
    """Return the body of a chat completion with one choice."""
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def http(status, body, headers=""):
    """Return the text of a raw HTTP response."""
    body = body if isinstance(body, str) else json.dumps(body)
    return f"HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}"


_RIGHT = json.dumps(completion("1"))
FAULTS = {
    "429": ("RateLimited", http(429, {"error": "slow down"})),
    "500": ("ServerError", http(500, _RIGHT)),
    "no choices": ("BrokenAnswer", http(200, {"choices": []})),
    "half the JSON": ("BrokenAnswer", http(200, _RIGHT[:40])),
    "aborted": ("BrokenAnswer", http(200, completion("1", "abort"))),
    "cut body": ("ConnectionFailed", http(200, _RIGHT)[:-10]),
    "cut stream": (
        "ConnectionFailed",
        f"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n{len(_RIGHT):x}\r\n{_RIGHT}\r\n",
    ),
    "hung up": ("ConnectionFailed", ""),
}
"""For each fault, the cause that an episode records, and the raw text that the server sends before it hangs up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "authorization": self.headers["Authorization"]})
        self.server.headers = self.headers
        answer = self.server.script(body)
        with suppress(ConnectionError):
            self.wfile.write((answer if isinstance(answer, str) else http(200, answer)).encode())


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def mock_endpoint(script):
    """Yield a running server. `script` maps each request's body to a completion, or to the text of a raw response."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.requests, server.url = script, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
