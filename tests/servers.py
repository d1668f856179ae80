"""`ramet serve` in a process of its own."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

KEY = "test-key"


@contextmanager
def serving(model, *flags, key=KEY):
    """Yields a client whose `base_url` is the server's root."""
    command = [sys.executable, "-m", "ramet", "serve", "--model.name", str(model), "--seq_len", "512", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"RAMET_API_KEY": key}
    ) as server:
        try:
            root = server.stdout.readline().split()[-1].removesuffix("/v1")
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=root, headers=headers, timeout=60) as client:
                yield client
        finally:
            server.terminate()
        assert server.wait(30) == 0


def gauge(client, name):
    return next(float(line.split()[-1]) for line in client.get("/metrics").text.splitlines() if line.startswith(name))


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)
    return value
