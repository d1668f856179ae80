"""Times the dashboard's pages in headless Chromium on a long run, and takes the peak memory of its server.

    python benchmarks/dashboard.py [--steps 100000] [--episodes-per-step 2]

The run is made up. Each step has 40 metrics, and each episode is one turn with a reply of 128 tokens.
A page's time runs from its request, with an empty browser cache, until its main element is there.
"""

import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
from common import RAMET, announced_address, argument_parser
from measure import memory_status_bytes
from playwright.sync_api import Browser, sync_playwright

from ramet.records import Completion, Episode, Group, Request, Turn
from ramet.rollouts import Reply, Result
from ramet.rundir.episode_records import episode_record
from ramet.rundir.json_lines import JsonLines
from ramet.rundir.run_directory import RunDirectory

RUN_NAME = "long"
USUAL_METRICS = """reward/mean loss/mean entropy/mean mismatch_kl/mean optim/grad_norm optim/lr time/step time/wait
time/train tokens/flat tokens/computed episodes/errors episodes/timeouts episodes/ok episodes/tokens episodes/cut_off
perf/mfu groups/no_signal staleness/mean staleness/max"""
METRICS = [*USUAL_METRICS.split(), *(f"train/source/metrics/m{number}" for number in range(20))]
VOCABULARY = [f" w{number}" for number in range(5000)]
PROMPT_TOKENS = 60
REPLY_TOKENS = 128
LOADS_PER_PAGE = 5
EPISODES_OPENED = 20


class View(NamedTuple):
    """A page of the dashboard to time."""

    name: str
    selector: str
    """The page counts as drawn once an element matches this."""
    fragments: list[str]
    """The page is loaded once for each of these, which is the part of its address after `#/`."""


def token_texts(token_ids: list[int]) -> list[str]:
    return [VOCABULARY[token_id] for token_id in token_ids]


def group_id(step: int) -> str:
    return f"train-source-0-{step}"


def made_up_episode(episode_id: str) -> Episode:
    token_ids = random.choices(range(len(VOCABULARY)), k=REPLY_TOKENS)
    logprobs = [-random.random() for _ in token_ids]
    text = "".join(token_texts(token_ids))
    reply = Reply(text, {"role": "assistant", "content": text}, "stop", [], token_ids, logprobs)
    turn = Turn(
        messages=[{"role": "user", "content": "".join(random.choices(VOCABULARY, k=PROMPT_TOKENS))}],
        tools=[],
        request=Request([], 0),
        completion=Completion(token_ids, logprobs, [0], "stop"),
        reply=reply,
        train=True,
        prompt_tokens=PROMPT_TOKENS,
        completion_tokens=REPLY_TOKENS,
    )
    result = Result(random.random())
    advantages = {"policy": random.random() - 0.5}
    return Episode(episode_id, seed=0, turns=[turn], outcome="ok", result=result, advantages=advantages)


def write_run(folder: Path, steps: int, episodes_per_step: int) -> None:
    folder.mkdir()
    RunDirectory(folder, "rl").set_status("done")
    metrics_file = JsonLines(folder / "metrics.jsonl")
    episodes_file = JsonLines(folder / "episodes.jsonl")
    for step in range(1, steps + 1):
        metrics = {key: random.random() for key in METRICS}
        metrics_file.append([{"step": step, "time": time.time()} | metrics])
        episodes = [made_up_episode(f"{group_id(step)}-{number}") for number in range(episodes_per_step)]
        group = Group(group_id(step), "train", "source", {}, task_id=step, task_hash="", epoch=0, episodes=episodes)
        episodes_file.append(episode_record(step, group, episode, token_texts) for episode in episodes)


def seconds_until_indexed(address: str, route: str, **query: str) -> float:
    """Ask a route of the API again and again, until it has read the whole run."""
    started = time.perf_counter()
    indexed_share = 0
    while indexed_share < 1:
        response = httpx.get(f"{address}api/{route}", params={"run": RUN_NAME, **query}, trust_env=False)
        indexed_share = response.json()["indexed"]
    return time.perf_counter() - started


def seconds_until_drawn(browser: Browser, url: str, selector: str) -> float:
    page = browser.new_page()  # Each new page has an empty cache.
    page.goto(url, wait_until="commit")
    drawn_at = page.wait_for_function("wanted => document.querySelector(wanted) && performance.now()", arg=selector)
    milliseconds = drawn_at.json_value()
    page.close()
    return milliseconds / 1000


def time_views(address: str, steps: int, episodes_per_step: int) -> None:
    episode_fragments = []
    for _ in range(EPISODES_OPENED):
        episode_id = f"{group_id(random.randint(1, steps))}-{random.randrange(episodes_per_step)}"
        episode_fragments.append(f"episode?run={RUN_NAME}&id={episode_id}")
    views = [
        View("the list of runs", "table.runs", ["runs"] * LOADS_PER_PAGE),
        View("the overview", "line-chart svg", [f"overview?run={RUN_NAME}"] * LOADS_PER_PAGE),
        View("all metrics", "line-chart svg", [f"metrics?run={RUN_NAME}"] * LOADS_PER_PAGE),
        View("the table of episodes", "table.episodes", [f"episodes?run={RUN_NAME}"] * LOADS_PER_PAGE),
        View("an episode", ".sampled", episode_fragments),
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, selector, fragments in views:
            seconds = [seconds_until_drawn(browser, f"{address}#/{fragment}", selector) for fragment in fragments]
            print(f"{name}: median {median(seconds):.2f} s, slowest of {len(seconds)} {max(seconds):.2f} s")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--episodes-per-step", type=int, default=2)
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder, RUN_NAME), args.steps, args.episodes_per_step)
        file_bytes = sum(file.stat().st_size for file in Path(folder).rglob("*.jsonl"))
        print(f"The files have {file_bytes / 1e6:.0f} MB.")
        with subprocess.Popen([*RAMET, "dashboard", folder], stdout=subprocess.PIPE, text=True) as server:
            try:
                address = announced_address(server)
                indexing = seconds_until_indexed(address, "run") + seconds_until_indexed(address, "episodes")
                print(f"indexing: {indexing:.1f} s")
                time_views(address, args.steps, args.episodes_per_step)
                print(f"a search of all text: {seconds_until_indexed(address, 'episodes', text='w17 w4'):.1f} s")
                print(f"the server's peak resident memory: {memory_status_bytes(server.pid, 'VmHWM') / 1e6:.0f} MB")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
