"""The manual's links lead somewhere, its commands and configs are valid, and the README's example runs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from ramet.config.loader import load_arguments
from ramet.recipes.launch import COMMANDS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return [body for tag, body in FENCE.findall(read(page)) if tag == language]


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def example_commands():
    """Each as its arguments. `$E` stands for what the page says that it is."""
    for page in PAGES:
        text = read(page)
        for name, value in re.findall(r"`(\w+)=(examples/\S+)`", text):
            text = text.replace(f"${name}/", f"{value}/")
        for command in re.findall(r"ramet ((?:rl|sft|eval) @ examples/[^`&#\n]*)", text):
            yield pytest.param(shlex.split(command), id=command.strip())


def whole_configs():
    """The TOML blocks that name a model and what it is to work on."""
    for page in PAGES:
        for number, block in enumerate(blocks(page, "toml"), 1):
            table = tomllib.loads(block)
            for key, command in (("orchestrator", "rl"), ("data", "sft"), ("source", "eval")):
                if key in table and "name" in table.get("model", {}):
                    yield pytest.param(command, block, id=f"{page.name}-{number}")


def write_named_files(page, folder):
    """The blocks whose first line is a comment with a file's name."""
    for _, body in FENCE.findall(read(page)):
        if name := re.match(r"# (\S+\.(?:py|toml))\n", body):
            (folder / name[1]).write_text(body, encoding="utf-8")


def command_lines(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("ramet ")]


@pytest.fixture
def shell(tmp_path):
    """The options of a process in a new folder, with this environment activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    yield {"cwd": tmp_path, "env": os.environ | {"PATH": path}}
    shutil.rmtree(tmp_path / "outputs", ignore_errors=True)  # a real model's checkpoint and export take 2 GB


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {ROOT / link.partition("#")[0] for link in links(README)} >= set(PAGES) - {README}


@pytest.mark.parametrize("arguments", list(example_commands()))
def test_a_command_on_the_examples_is_valid(arguments, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = load_arguments(COMMANDS[arguments[0]].schema, arguments[1:])
    for file in re.findall(r'"([^"]+\.(?:py|jsonl|jinja))[":]', config.model_dump_json()):
        assert Path(file).is_file(), file


@pytest.mark.parametrize(("command", "block"), list(whole_configs()))
def test_a_whole_config_is_valid(command, block, tmp_path):
    (file := tmp_path / "config.toml").write_text(block, encoding="utf-8")
    load_arguments(COMMANDS[command].schema, ["@", str(file)])


def test_the_quickstart_passes_a_dry_run(shell):
    (recipe,) = re.findall(r"(?m)^quickstart:.*\n\t\$\(BIN\)/(.*)", read(ROOT / "Makefile"))
    subprocess.run(shlex.split(recipe.replace("$(ARGS)", "--dry-run")), check=True, **shell | {"cwd": ROOT})


def test_getting_started_passes_its_dry_run(shell, tmp_path):
    page = ROOT / "docs/getting-started.md"
    write_named_files(page, tmp_path)
    (line,) = (line for line in command_lines(page) if "--dry-run" in line)
    subprocess.run(shlex.split(line, comments=True), check=True, **shell)


@pytest.mark.slow
def test_getting_started_learns_its_task(shell, tmp_path):
    write_named_files(page := ROOT / "docs/getting-started.md", tmp_path)
    (line,) = (line for line in command_lines(page) if line.startswith("ramet rl") and "--" not in line)
    subprocess.run(shlex.split(line), check=True, **shell)
    lines = map(json.loads, read(tmp_path / "outputs/brief/metrics.jsonl").splitlines())
    before, after = (line["eval/held-out/reward"] for line in lines if "eval/held-out/reward" in line)
    assert before < 0.25 and after > 0.9


def test_the_readmes_commands_run_as_written(shell, tmp_path):
    write_named_files(README, tmp_path)
    check, train, dashboard = (shlex.split(line, comments=True) for line in command_lines(README))
    assert [check[1], train[1], dashboard[1]] == ["check", "rl", "dashboard"]
    subprocess.run(check, check=True, **shell)
    subprocess.run(train, check=True, **shell)

    (run,) = (tmp_path / "outputs").iterdir()
    assert json.loads(read(run / "run.json"))["status"] == "done"
    assert (run / "model/config.json").is_file() and any(run.glob("model/*.safetensors"))

    with subprocess.Popen(dashboard, stdout=subprocess.PIPE, text=True, **shell) as server:
        try:
            address = server.stdout.readline().split()[-1]
            listed = httpx.get(f"{address}api/runs", timeout=60, trust_env=False).json()["runs"]
        finally:
            server.terminate()
    assert [(shown["name"], shown["status"]) for shown in listed] == [(run.name, "done")]
