"""Times the dashboard in headless Chromium on a long run, and takes the peak memory of its server.

The run is made up: a step's line has 40 keys, and an episode is one turn with a reply of 128 tokens.
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx
from playwright.sync_api import sync_playwright

from ramet.records import Completion, Episode, Group, Request, Turn
from ramet.rollouts import Reply, Result
from ramet.rundir.episode_records import episode_record
from ramet.rundir.json_lines import JsonLines
from ramet.rundir.run_directory import RunDirectory

KEYS = """reward/mean loss/mean entropy/mean mismatch_kl/mean optim/grad_norm optim/lr time/step time/wait time/train
tokens/flat tokens/computed episodes/errors episodes/timeouts episodes/ok episodes/tokens episodes/cut_off perf/mfu
groups/no_signal staleness/mean staleness/max"""
WORDS = [f" w{number}" for number in range(5000)]
REPLY_TOKENS, TRIES = 128, 20


def made_up_episode(name: str) -> Episode:
    ids = random.choices(range(len(WORDS)), k=REPLY_TOKENS)
    logprobs, text = [-random.random() for _ in ids], "".join(WORDS[token] for token in ids)
    reply = Reply(text, {"role": "assistant", "content": text}, "stop", [], ids, logprobs)
    prompt = [{"role": "user", "content": "".join(random.choices(WORDS, k=60))}]
    turn = Turn(prompt, [], Request([], 0), Completion(ids, logprobs, [0], "stop"), reply, True, 60, REPLY_TOKENS)
    return Episode(name, 0, [turn], "ok", Result(random.random()), {"policy": random.random() - 0.5})


def write_run(folder: Path, steps: int, per_step: int) -> None:
    folder.mkdir()
    RunDirectory(folder, "rl").set_status("done")
    metrics, episodes = JsonLines(folder / "metrics.jsonl"), JsonLines(folder / "episodes.jsonl")
    keys = [*KEYS.split(), *(f"train/source/metrics/m{number}" for number in range(20))]
    for step in range(1, steps + 1):
        metrics.append([{"step": step, "time": time.time()} | {key: random.random() for key in keys}])
        siblings = [made_up_episode(f"train-source-0-{step}-{number}") for number in range(per_step)]
        group = Group(f"train-source-0-{step}", "train", "source", {}, step, "", 0, siblings)
        episodes.append(
            episode_record(step, group, episode, lambda ids: [WORDS[i] for i in ids]) for episode in siblings
        )


def read_to_the_end(address: str, route: str, **query: str) -> float:
    started = time.perf_counter()
    while httpx.get(f"{address}api/{route}", params={"run": "long", **query}, trust_env=False).json()["indexed"] < 1:
        pass
    return time.perf_counter() - started


def time_views(address: str, steps: int, per_step: int) -> None:
    ids = (f"train-source-0-{random.randint(1, steps)}-{random.randrange(per_step)}" for _ in range(TRIES))
    views = {
        "the list of runs": ("table.runs", ["runs"] * 5),
        "the overview": ("line-chart svg", ["overview?run=long"] * 5),
        "all metrics": ("line-chart svg", ["metrics?run=long"] * 5),
        "the table of episodes": ("table.episodes", ["episodes?run=long"] * 5),
        "an episode": (".sampled", [f"episode?run=long&id={name}" for name in ids]),
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, (selector, places) in views.items():
            seconds = []
            for place in places:
                page = browser.new_page()  # with an empty cache
                page.goto(f"{address}#/{place}", wait_until="commit")
                drawn = page.wait_for_function(
                    "wanted => document.querySelector(wanted) && performance.now()", arg=selector
                )
                seconds.append(drawn.json_value() / 1000)
                page.close()
            print(f"{name}: median {median(seconds):.2f} s, slowest of {len(seconds)} {max(seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--episodes-per-step", type=int, default=2)
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder, "long"), args.steps, args.episodes_per_step)
        print(f"The files have {sum(file.stat().st_size for file in Path(folder).rglob('*.jsonl')) / 1e6:.0f} MB.")
        with subprocess.Popen([sys.executable, "-m", "ramet", "dashboard", folder], stdout=subprocess.PIPE) as server:
            try:
                address = server.stdout.readline().decode().split()[-1]
                print(f"indexing: {read_to_the_end(address, 'run') + read_to_the_end(address, 'episodes'):.1f} s")
                time_views(address, args.steps, args.episodes_per_step)
                print(f"a search of all text: {read_to_the_end(address, 'episodes', text='w17 w4'):.1f} s")
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
                print(f"the server's peak resident memory: {int(peak) * 1024 / 1e6:.0f} MB")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
