"""Small helpers that several benchmarks share. This module imports neither torch nor ramet."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RAMET = [sys.executable, "-m", "ramet"]
API_KEY = "benchmark"


class Server(NamedTuple):
    """A running `ramet serve`."""

    base_url: str
    """The address for an OpenAI client, which ends in `/v1`."""
    pid: int


def argument_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser whose `--help` shows the description with its line breaks."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def ramet_command(command: str, config: dict, file: Path) -> list[str]:
    """Write the config to `file`, and return the command line that runs `ramet <command>` on it."""
    file.write_text(json.dumps(config))
    return [*RAMET, command, "@", str(file)]


@contextmanager
def running_server(model: str) -> Iterator[Server]:
    """Run `ramet serve` with `API_KEY` for the length of the block."""
    command = [*RAMET, "serve", "--model.name", model]
    environment = os.environ | {"RAMET_API_KEY": API_KEY}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Server(announced_address(process), process.pid)
        finally:
            process.terminate()


def announced_address(server: subprocess.Popen) -> str:
    """Wait until one of ramet's servers is ready, and return the address with which its first line of output ends."""
    words = server.stdout.readline().split()
    if not words:
        raise SystemExit("The server ended before it was ready.")
    return words[-1]


def hide_gpus() -> None:
    """Keep this process and its children on the CPU. ramet would take a GPU if it saw one."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def english_words() -> list[str]:
    """Return the README's words, from which the benchmarks make up text that tokenizes as English does."""
    text = (HERE.parent / "README.md").read_text(encoding="utf-8")
    return [word for word in text.split() if word.isalpha()]


def format_numbers(numbers: list[float], digits: int = 1) -> str:
    return ", ".join(f"{number:.{digits}f}" for number in numbers)
