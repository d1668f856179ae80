"""Helpers for tests that run `ramet serve` in a process of its own."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

KEY = "test-key"


@contextmanager
def serving(model, *flags, key=KEY):
    """Start a server, and yield an HTTP client whose `base_url` is the server's root."""
    command = [sys.executable, "-m", "ramet", "serve", "--model.name", str(model), "--seq_len", "512", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"RAMET_API_KEY": key}
    ) as server:
        try:
            root = server.stdout.readline().split()[-1].removesuffix("/v1")
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=root, headers=headers, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.terminate()
        assert server.wait(30) == 0


def read_metric(text, name):
    """Return one value from the text of `/metrics`."""
    return next(float(line.split()[-1]) for line in text.splitlines() if line.startswith(name))


def gauge(client, name):
    """Return the current value of one of the server's metrics."""
    return read_metric(client.get("/metrics").text, name)


def until(condition, seconds=120):
    """Poll `condition` until it returns a true value, and return that. The limit only guards against a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never became true."
        time.sleep(0.05)
    return value
