"""Fixtures for the dashboard's tests: real runs, the server on them, and a page in headless Chromium."""

import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

import ramet
from tests.dashboard import showcase
from tests.orchestrate.mock_endpoint import mock_endpoint
from tests.runs import rl_config, source

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def outputs(tiny_folder, tmp_path_factory):
    """A folder of runs that ramet wrote."""
    folder = tmp_path_factory.mktemp("outputs")
    held_out = {
        "interval": 4,
        "sampling": {"max_completion_tokens": 6},
        "source": [source("letters", "held", 0, count=4)],
    }
    config = rl_config(tiny_folder(), folder, [source("letters", workers=0)], "fast", {"eval": held_out}, max_steps=8)
    ramet.run("rl", config)
    ramet.run("rl", config | {"run": {"name": "slow"}, "trainer": {"optim": {"lr": 1e-4}}})
    ramet.run("rl", rl_config(tiny_folder(), folder / "old", [source("constant", workers=0, reward=0.35)], "flat"))
    with mock_endpoint(showcase.answer) as endpoint:
        sources = [{"name": "show", "env": {"id": f"{showcase.__file__}:env", "workers": 0}}]
        model = {"model": {"name": "scripted"}, "client": {"base_url": endpoint.url}, "group_size": 2}
        ramet.run("eval", {"output_dir": str(folder), "run": {"name": "show"}, "source": sources} | model)
    return folder


@pytest.fixture(scope="module")
def address(outputs):
    """The URL of a `ramet dashboard` process that serves `outputs`."""
    command = [sys.executable, "-m", "ramet", "dashboard", outputs, "--allow-host", "proxy.example"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()
        assert server.wait(30) == 0


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, address):
    """A page that fails the test if a script raises, breaks the content policy, or contacts another server."""
    page = browser.new_page(base_url=address, viewport={"width": 1280, "height": 720})
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith((address, "data:")) or faults.append(request.url))
    yield page
    page.close()
    assert not faults
