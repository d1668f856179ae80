"""The manual's links lead somewhere, its commands and configs are valid, and its examples run."""

import ast
import asyncio
import inspect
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

import ramet
from ramet.config.loader import load_arguments, load_dict
from ramet.config.schemas import SessionConfig
from ramet.recipes.launch import COMMANDS
from tests import tiny

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    """Return the text of each fenced code block in that language."""
    return [body for tag, body in FENCE.findall(read(page)) if tag == language]


def links(page):
    """Return the targets of a page's links, apart from those to the web."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    titles = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def example_commands():
    """Yield the arguments of each command on an example's config, with variables that its page defines filled in."""
    for page in PAGES:
        text = read(page)
        for name, value in re.findall(r"`(\w+)=(examples/\S+)`", text):
            text = text.replace(f"${name}/", f"{value}/")
        for command in re.findall(r"ramet ((?:rl|sft|eval) @ examples/[^`&#\n]*)", text):
            yield pytest.param(shlex.split(command), id=command.strip())


def whole_configs():
    """Yield the TOML blocks that name a model and what it is to work on."""
    for page in PAGES:
        for number, block in enumerate(blocks(page, "toml"), 1):
            table = tomllib.loads(block)
            for key, command in (("orchestrator", "rl"), ("data", "sft"), ("source", "eval")):
                if key in table and "name" in table.get("model", {}):
                    yield pytest.param(command, block, id=f"{page.name}-{number}")


def write_named_files(page, folder):
    """Write each block whose first line is a comment with a file's name to that file."""
    for _, body in FENCE.findall(read(page)):
        name = re.match(r"# (\S+\.(?:py|toml))\n", body)
        if name:
            (folder / name[1]).write_text(body, encoding="utf-8")


def command_lines(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("ramet ")]


@pytest.fixture
def shell(tmp_path):
    """Yield the `subprocess` options for a command in a new folder, with this virtual environment activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    yield {"cwd": tmp_path, "env": os.environ | {"PATH": path}}
    shutil.rmtree(tmp_path / "outputs", ignore_errors=True)  # A real model's checkpoint and export take 2 GB.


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
    file = tmp_path / "config.toml"
    file.write_text(block, encoding="utf-8")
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
    page = ROOT / "docs/getting-started.md"
    write_named_files(page, tmp_path)
    (line,) = (line for line in command_lines(page) if line.startswith("ramet rl") and "--" not in line)
    subprocess.run(shlex.split(line), check=True, **shell)
    lines = map(json.loads, read(tmp_path / "outputs/brief/metrics.jsonl").splitlines())
    before, after = (line["eval/held-out/reward"] for line in lines if "eval/held-out/reward" in line)
    assert before < 0.25
    assert after > 0.9


def test_the_readmes_commands_run_as_written(shell, tmp_path):
    write_named_files(README, tmp_path)
    check, train, dashboard = (shlex.split(line, comments=True) for line in command_lines(README))
    assert [check[1], train[1], dashboard[1]] == ["check", "rl", "dashboard"]
    subprocess.run(check, check=True, **shell)
    subprocess.run(train, check=True, **shell)

    (run,) = (tmp_path / "outputs").iterdir()
    assert json.loads(read(run / "run.json"))["status"] == "done"
    assert (run / "model/config.json").is_file()
    assert any(run.glob("model/*.safetensors"))

    with subprocess.Popen(dashboard, stdout=subprocess.PIPE, text=True, **shell) as server:
        try:
            address = server.stdout.readline().split()[-1]
            listed = httpx.get(f"{address}api/runs", timeout=60, trust_env=False).json()["runs"]
        finally:
            server.terminate()
    assert [(shown["name"], shown["status"]) for shown in listed] == [(run.name, "done")]


def run_example(code, namespace):
    """Run a block of Python as a notebook does, which allows `await` outside a function."""
    compiled = compile(code, "<example>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    result = eval(compiled, namespace)
    if inspect.iscoroutine(result):
        asyncio.run(result)


SESSION_EXAMPLES = blocks(ROOT / "docs/session.md", "python")


@pytest.mark.parametrize("code", SESSION_EXAMPLES, ids=range(1, len(SESSION_EXAMPLES) + 1))
def test_an_example_on_the_session_page_runs(code, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {"model": {"name": str(model_folder)}, "seq_len": 96}
    question = {"role": "user", "content": "Name a colour."}
    with ramet.Session(config) as session:
        prompt = session.render([question])
        [replies] = session.sample([prompt], n=4, max_tokens=4)
        # These are the names that the page leaves to its reader.
        namespace = {
            "asyncio": asyncio,
            "ramet": ramet,
            "session": session,
            "config": config,
            "name": str(model_folder),
            "conversations": [[question, {"role": "assistant", "content": colour}] for colour in ("Red.", "Blue.")],
            "batch": [reply.as_example(sign) for reply, sign in zip(replies, [1, -1, 1, -1], strict=True)],
            "next_prompts": [prompt],
            "step": 7,
        }
        run_example(code.replace(tiny.REAL_MODEL, str(model_folder)), namespace)

        if "session.forward_backward(" in code and "optim_step(" not in code:
            assert session.optim_step()["optim/grad_norm"] > 0
    if "state" in namespace:
        assert namespace["state"] == {"step": 7}
    # One example only builds a config. tests/runtime/test_session_on_ranks.py opens such a session.
    load_dict(SessionConfig, namespace["config"])


def test_the_custom_loop_is_short_and_uses_only_the_public_names():
    code = read(ROOT / "examples/custom-loop/grpo.py")
    assert len(code.splitlines()) <= 60
    modules = set()
    attributes = set()
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Import(names=aliases):
                modules.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases):
                modules.update(f"{module}.{alias.name}" for alias in aliases)
            case ast.Attribute(value=ast.Name(id="ramet"), attr=attribute):
                attributes.add(attribute)
    assert {module for module in modules if module.partition(".")[0] == "ramet"} == {"ramet"}
    assert attributes <= set(ramet.__all__)
