"""The real server, and its page in headless Chromium, on run directories that real runs wrote."""

import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import time
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from tests.dashboard import showcase
from tests.runs import lines, rl_config, steps


def pane(page, key):
    return page.locator(f".pane[data-keys='{key}']")


def plotted(page, key):
    """Return the [step, value] pairs of each line that a metric's chart draws."""
    chart = pane(page, key).locator("line-chart")
    chart.scroll_into_view_if_needed()
    expect(chart.locator("svg")).to_be_visible()
    page.wait_for_function("chart => chart.isNearWindow", arg=chart.element_handle())
    drawn = chart.evaluate("chart => chart.drawnLines")
    return [[[x, y] for x, y in zip(line["x"], line["y"], strict=True)] for line in drawn]


def recorded(run, key):
    """Return the [step, value] pairs of a metric in `metrics.jsonl`."""
    return [[line["step"], line[key]] for line in lines(run, "metrics") if key in line]


def listed(page):
    """Return the ids in the table of episodes."""
    return page.locator("table.episodes tbody a").evaluate_all("links => links.map(link => link.title)")


def test_runs_are_listed_and_overlaid_with_their_differences(page, outputs):
    page.goto("")
    expect(page.locator("table.runs tbody a")).to_have_text(["show", "old/flat", "slow", "fast"])
    expect(page.locator("table.runs .badge")).to_have_text(["done"] * 4)
    for name in ("fast", "slow"):
        page.get_by_label(f"Overlay {name}").check()
    expect(page.locator("table.config td")).to_have_text(["trainer.optim.lr", "0.01", "0.0001"])
    assert plotted(page, "reward/mean") == [recorded(outputs / name, "reward/mean") for name in ("fast", "slow")]


def test_the_overview_of_training_draws_the_file_and_warns(page, outputs):
    page.goto("#/overview?run=fast")
    expect(page.locator("button.fold")).to_have_text(["Train", "Eval", "Stability", "Inference", "Performance"])
    for key in ("reward/mean", "eval/held/reward", "optim/grad_norm", "perf/mfu"):
        assert plotted(page, key) == [recorded(outputs / "fast", key)]
    expect(page.locator(".findings")).to_contain_text("Replies are cut off")
    expect(page.locator(".findings")).not_to_contain_text("No signal")
    page.goto("#/overview?run=old/flat")
    expect(page.locator(".findings")).to_contain_text("100% of groups gave all their episodes the same reward")
    page.get_by_role("link", name="Config").click()
    expect(page.locator("tr", has_text="orchestrator.train.source.constant.env.args.reward")).to_contain_text("0.35")


def test_the_overview_of_an_eval_agrees_with_its_summary(page, outputs):
    summary = json.loads((outputs / "show/summary.json").read_text())["show"]
    page.goto("#/overview?run=show")
    expect(page.locator(".tile > b")).to_have_text(["12 / 12", "{:.3f} to {:.3f}".format(*summary["bounds"]["reward"])])
    expect(page.locator(".tiles")).to_contain_text("95% interval {:.3f} to {:.3f}".format(*summary["interval"]))
    expect(page.locator(".usage td").nth(7)).to_have_text(str(summary["usage"]["prompt_tokens"]))
    expect(page.locator(".findings")).to_contain_text("4 of 12 episodes of show")
    expect(page.locator(".bar small:first-child")).to_have_text(["4", "2", "2"])
    page.locator(".bar").last.click()
    expect(page.locator(".counts")).to_contain_text("2 episodes of 12, mean reward 1")
    page.goto("#/episodes?run=show")
    expect(page.locator(".counts")).to_contain_text("mean reward {:.3g} to {:.3g}".format(*summary["bounds"]["reward"]))


@pytest.mark.parametrize("first_format", [1, 2])
def test_the_scores_of_a_training_run_cover_its_failed_episodes(page, copied, first_format):
    """Of 20 episodes 4 were right, and 16 raised. Format 1 stored the mean of those 4."""
    step = {"time/step": 1, "episodes/ok": 4, "episodes/errors": 16, "episodes/timeouts": 0, "reward/mean": 1.0}
    held = {"reward": 1.0, "episodes": 20, "errors": 16}
    if first_format == 2:
        step |= {"episodes/misses": 0, "reward/mean": 0.2, "reward/upper_bound": 1.0}
        held |= {"misses": 0, "reward": 0.2, "bounds/reward/high": 1.0}
    evaluation = {"time/eval": 1} | {f"eval/held/{key}": value for key, value in held.items()}
    history = (json.dumps({"step": 1, "time": time.time()} | line) + "\n" for line in (step, evaluation))
    (copied / "metrics.jsonl").write_text("".join(history))
    page.goto("#/overview?run=copy")
    expect(page.locator(".tile > b", has_text="0.200 to 1.000")).to_have_count(2)
    assert plotted(page, "eval/held/reward") == [[[1, pytest.approx(0.2)]]]
    page.goto("#/runs")
    expect(page.locator("tr", has_text="copy").locator("td", has_text="0.200 to 1.000")).to_have_count(2)


def test_metrics_have_a_pane_each_and_filter_fold_smooth_and_zoom(page, outputs):
    page.goto("#/metrics?run=fast")
    keys = {key for line in lines(outputs / "fast", "metrics") for key in line} - {"step", "time"}
    gauges = {key for line in lines(outputs / "fast", "metrics", step=None) for key in line} - {"step", "time"}
    expect(page.locator(".pane")).to_have_count(len(keys | gauges))
    page.get_by_label("keys").fill("^(optim/(lr|grad)|reward)")
    expect(page.locator("figcaption span")).to_have_text(["reward/mean", "optim/grad_norm", "optim/lr"])
    page.get_by_role("button", name="optim").click()
    expect(page.locator(".pane")).to_have_count(1)
    assert plotted(page, "reward/mean") == [recorded(outputs / "fast", "reward/mean")]
    box = page.locator(".plot-area").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 1.5 / 7, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 3.5 / 7, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.get_by_label("step max")).to_have_value("5")
    assert plotted(page, "reward/mean") == [recorded(outputs / "fast", "reward/mean")[1:5]]
    page.get_by_label("Smoothing").fill("0.5")
    page.wait_for_function("() => document.querySelector('line-chart').spec.smoothing === 0.5")
    first, second, third = (value for _, value in recorded(outputs / "fast", "reward/mean")[1:4])
    assert plotted(page, "reward/mean")[0][2][1] == pytest.approx((first / 4 + second / 2 + third) / 1.75)
    page.get_by_label("keys").fill("(")
    expect(page.locator(".empty")).to_have_text("That is not a regular expression.")


def test_a_chart_draws_its_axes_band_and_tooltip_where_the_data_says(page, copied):
    scores = {0: (0.2, 0.1, 0.4), 10: (0.5, None, None), 20: (0.8, 0.6, 0.9)}
    keys = ("eval/held/reward", "eval/held/interval/low", "eval/held/interval/high")
    history = [{"step": step, "time": 0} | dict(zip(keys, values, strict=True)) for step, values in scores.items()]
    (copied / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in history))
    page.goto("#/overview?run=copy")
    chart = pane(page, "eval/held/reward")
    expect(chart.locator(".x-label")).to_have_text(["0", "10", "20"])
    expect(chart.locator(".y-label")).to_have_text(["0.2", "0.4", "0.6", "0.8"])

    def pixels(selector, attribute):
        return chart.locator(selector).evaluate_all("(nodes, name) => nodes.map(n => +n.getAttribute(name))", attribute)

    def points(selector):
        return chart.locator(selector).evaluate("node => [...node.points].flatMap(point => [point.x, point.y])")

    left, middle, right = pixels(".x-label", "x")
    bottom, *_, top = pixels(".grid", "y1")
    assert top < bottom

    def y(value):
        return bottom + (value - 0.2) / (0.8 - 0.2) * (top - bottom)

    assert points(".series") == pytest.approx([left, y(0.2), middle, y(0.5), right, y(0.8)], abs=0.01)
    assert points(".band") == pytest.approx([left, y(0.4), right, y(0.9), right, y(0.6), left, y(0.1)], abs=0.01)
    chart.locator(".plot-area").hover(position={"x": right - 10, "y": 50})
    expect(chart.locator(".tooltip > div")).to_have_text(["step 20", "0.8 [0.6, 0.9]"])
    page.mouse.move(0, 0)
    expect(chart.locator(".tooltip")).to_have_count(0)


def test_one_filter_serves_every_view_and_the_keyboard_walks_it(page, outputs):
    page.goto("#/episodes?run=fast")
    expect(page.locator(".pager")).to_contain_text("Page 1 of 2")
    page.get_by_label("kind").select_option("train")
    page.get_by_label("source").select_option("letters")
    page.get_by_label("outcome").select_option("ok")
    for label, value in {"step min": "3", "reward min": "0.6", "text": "TASK 1"}.items():
        page.get_by_label(label).fill(value)
    wanted = [
        episode["id"]
        for episode in reversed(lines(outputs / "fast", "episodes", kind="train"))
        if episode["step"] >= 3 and episode["reward"] >= 0.6 and "task 1" in episode["messages"][0]["content"]
    ]
    assert len(wanted) > 2
    expect(page).to_have_url(re.compile("(?=.*step_min)(?=.*reward_min)(?=.*text)"))
    expect(page.locator(".counts b")).to_have_text(f"{len(wanted)} episodes")
    assert listed(page) == wanted
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("h2", has_text="Spread")).to_contain_text(f"{len(wanted)} episodes")
    assert plotted(page, "reward/mean") == [recorded(outputs / "fast", "reward/mean")[2:]]
    page.locator(".tabs").get_by_text("episodes").click()
    expect(page.locator(".counts")).to_be_visible()
    for key in ("j", "j", "Enter"):
        page.keyboard.press(key)
    for key, number in (("Shift", 1), ("j", 2), ("ArrowLeft", 1), ("k", 0)):
        page.keyboard.press(key)
        expect(page.locator("h1")).to_have_text(wanted[number])
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".counts b")).to_have_text("76 episodes")


def test_a_permanent_url_works_behind_a_prefix_and_shows_the_group_and_tokens(page, outputs):
    episode = lines(outputs / "fast", "episodes", step=2)[5]
    page.goto(f"node/7/port#/episode?run=fast&id={episode['id']}")
    expect(page.locator("h1")).to_have_text(episode["id"])
    assert urlsplit(page.url).path == "/node/7/port/"
    page.keyboard.press("t")
    (turn,) = episode["turns"]
    expect(page.locator(".token")).to_have_count(len(turn["tokens"]))
    shades = page.locator(".token").evaluate_all("spans => spans.map(s => +s.style.getPropertyValue('--surprise'))")
    assert shades == pytest.approx([min(1, -logprob / 6) for logprob in turn["logprobs"]], abs=1e-3)
    page.keyboard.press("g")
    expect(page.locator(".sibling")).to_have_count(4)
    advantages = [sibling["advantage"] for sibling in lines(outputs / "fast", "episodes", group_id=episode["group_id"])]
    shown = page.locator(".sibling > header span:last-child b").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(sorted(advantages, reverse=True), rel=0.05)


def show(page, task):
    """Open the first episode of one of the showcase's tasks."""
    page.goto(f"#/episode?run=show&id=eval-show-0-{showcase.TASKS.index(task)}-0")
    expect(page.locator("dd", has_text=re.compile(f"^{task}$"))).to_be_visible()


def test_the_viewer_shows_tools_reasoning_seats_branches_images_and_errors(page):
    show(page, "tools")
    result = page.locator(".call").get_by_text("the tool says 5")
    expect(result).to_be_hidden()
    page.locator(".call summary", has_text='add({"a": 2})').click()
    expect(result).to_be_visible()
    expect(page.locator(".reasoning")).to_have_text("I had better use the tool.")
    page.keyboard.press("r")
    expect(page.locator(".reasoning")).to_have_count(0)
    show(page, "seats")
    expect(page.locator(".seat h3")).to_have_text([re.compile("left.*0.75"), re.compile("right.*0.25")])
    expect(page.locator(".seat h4")).to_have_text(["Branch 1", "Branch 2"])
    expect(page.locator(".seat summary")).to_have_text("1 message as in an earlier branch")
    show(page, "image")
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 512)
    show(page, "raise")
    expect(page.locator(".failure")).to_contain_text("This episode failed KeyError")
    show(page, "judge")
    expect(page.locator(".failure")).to_contain_text("The scoring of its whole group failed ConnectionError")


def test_what_a_model_wrote_is_shown_as_text(page):
    show(page, "hostile")
    assert page.locator(".sampled .prose").all_text_contents() == [showcase.HOSTILE] * 2
    for place in (
        "#/episode?run=show&id=eval-show-0-1-0&group=1",
        "#/episodes?run=show",
        "#/episode?run=show&id=eval-show-0-4-0",
    ):
        page.goto("about:blank")
        page.goto(place)
        expect(page.locator("main")).to_contain_text("<script>window.hit=1</script>")
        assert page.locator("main img, main script").count() == 0 and page.evaluate("window.hit") is None


def test_a_live_run_updates_in_place_and_a_rewind_is_followed(page, outputs, model_folder, tmp_path):
    gate = tmp_path / "gate"
    gate.write_text("12")
    gated = {"name": "gated", "env": {"id": f"{showcase.__file__}:gated", "args": {"file": str(gate)}}}
    config = rl_config(model_folder, outputs, [gated], "live", max_steps=8, ckpt={"interval": 3})
    run = outputs / "live"
    (tmp_path / "rl.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "ramet", "rl", "@", tmp_path / "rl.json"]
    with subprocess.Popen(command) as launcher:
        try:
            page.goto("#/episodes?run=live")
            expect(page.locator(".counts")).to_contain_text(re.compile("^48 episodes.*8 running"), timeout=120_000)
            page.locator("tbody tr").first.click()
            expect(page.locator("main")).to_contain_text("Waiting for the environment.")
            expect(page.locator(".sampled")).to_have_count(1)
            page.get_by_role("link", name="Metrics").click()
            assert len(plotted(page, "optim/grad_norm")[0]) == 6
            chart = pane(page, "optim/grad_norm")
            height = chart.bounding_box()["y"]
            gate.write_text("100")
            expect(page.locator(".top .badge")).to_have_text("done")
            assert page.evaluate("scrollY") > 0 and chart.bounding_box()["y"] == pytest.approx(height, abs=1)
            assert plotted(page, "optim/grad_norm") == [recorded(run, "optim/grad_norm")]
        finally:
            launcher.terminate()
    for step in (6, 8):
        shutil.rmtree(run / f"checkpoints/step_{step}")
    subprocess.run([*command, "--resume", "--max_steps", "5", "--trainer.optim.lr", "1e-3"], check=True)
    expect(pane(page, "optim/lr").locator("figcaption b")).to_have_text("0.001")
    expect(page.locator(".top .badge")).to_have_text("done")  # the caption is the same a step before the end
    assert plotted(page, "optim/lr") == [[[1, 0.01], [2, 0.01], [3, 0.01], [4, 0.001], [5, 0.001]]]
    page.goto("#/episodes?run=live")
    expect(page.locator(".counts b")).to_have_text("40 episodes")
    shutil.rmtree(run)


@pytest.fixture
def copied(outputs):
    """A copy of the run "fast", named "copy", which a test may change."""
    yield shutil.copytree(outputs / "fast", outputs / "copy", ignore=shutil.ignore_patterns("checkpoints", "model"))
    shutil.rmtree(outputs / "copy")


def get_api(address, route, **query):
    return httpx.get(f"{address}api/{route}", params=query, trust_env=False)


def test_a_half_written_line_is_read_later_and_a_damaged_one_is_counted(address, copied):
    whole = (copied / "episodes.jsonl").read_bytes()
    (copied / "episodes.jsonl").write_bytes(whole[:-100])
    assert get_api(address, "episodes", run="copy").json()["count"] == 75
    with (copied / "episodes.jsonl").open("ab") as file:
        file.write(whole[-100:] + b'not JSON\n[]\n{"id": 3}\n')
    assert get_api(address, "episodes", run="copy").json()["count"] == 76
    assert get_api(address, "run", run="copy").json()["findings"][-1]["text"].endswith("left out: 3.")
    (copied / "episodes.jsonl").write_bytes(whole.replace(b'"letters"', b'"LETTERS"').replace(b'"held"', b'"HELD"') * 2)
    assert get_api(address, "episodes", run="copy").json()["categories"]["source"] == ["HELD", "LETTERS"]


def test_a_long_series_keeps_its_spike(address, copied):
    values = [1000.0 if step == 777 else step % 10 for step in range(5000)]
    text = "".join(json.dumps({"step": step, "time": 0, "x": value}) + "\n" for step, value in enumerate(values))
    (copied / "metrics.jsonl").write_text(text)
    while get_api(address, "run", run="copy").json()["indexed"] < 1:
        pass
    answer = get_api(address, "series", run="copy", key="x")
    series = answer.json()["x"]
    assert len(series["x"]) == 500 and max(series["high"]) == 1000 and series["y"][0] == 4.5
    assert answer.headers["content-encoding"] == "gzip"


@pytest.mark.parametrize(
    ("title", "late"),
    [
        ("Mismatch is rising", {"mismatch_kl/mean": 0.05}),
        ("Errors are rising", {"episodes/errors": 3, "failures/letters/KeyError": 3}),
        ("Steps are skipped", {"optim/skipped": 1}),
        ("Both wait for the environment", {"time/wait": 9, "time/train": 1, "time/sampler_idle": 8}),
        ("The trainer waits for the sampler", {"time/wait": 9, "time/train": 1, "time/sampler_idle": 0}),
    ],
)
def test_a_metric_that_gets_worse_gives_a_finding(address, copied, title, late):
    def titles(change):
        history = [
            line | {"time/wait": 1, "time/train": 9} | (change if line["step"] > 4 else {}) for line in steps(copied)
        ]
        (copied / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in history))
        return [finding["title"] for finding in get_api(address, "run", run="copy").json()["findings"]]

    assert title not in titles({}) and title in titles(late)


def test_a_run_whose_launcher_was_killed_is_not_shown_as_running(address, copied):
    (copied / "run.json").write_text((copied / "run.json").read_text().replace('"done"', '"running"'))
    assert get_api(address, "run", run="copy").json()["status"] == "running"
    for file in copied.iterdir():
        os.utime(file, (time.time() - 600,) * 2)
    assert get_api(address, "run", run="copy").json()["status"] == "lost"


def test_the_server_listens_on_loopback_and_checks_the_host_header(address):
    assert urlsplit(address).hostname == "127.0.0.1"
    codes = {"localhost:80": 200, "[::1]:80": 200, "proxy.example": 200, "other.example": 403, "127.0.0.1.example": 403}
    for host, code in codes.items():
        assert httpx.get(f"{address}api/runs", headers={"Host": host}, trust_env=False).status_code == code


def test_nothing_outside_the_folder_is_served(address, outputs, copied, tmp_path):
    outside = shutil.copytree(copied, tmp_path / "outside")
    (outside / "config.json").write_text('{"private": "do not show"}')
    for name in ("config.json", "episodes.jsonl", "metrics.jsonl"):
        (copied / name).unlink()
        (copied / name).symlink_to(outside / name)
    (copied / "link").symlink_to(outside)
    described = get_api(address, "run", run="copy").json()
    assert (
        described["config"] == described["keys"] == {} and get_api(address, "episodes", run="copy").json()["rows"] == []
    )
    for name in (str(outside), os.path.relpath(outside, outputs), "copy/link", "\0"):
        assert get_api(address, "run", run=name).status_code == 404
    for path in ("/static/../app.py", "/static/..%2fapp.py", "/fast/config.json", "/static/__init__.py"):
        connection = http.client.HTTPConnection(urlsplit(address).netloc)  # which sends a path as it is given
        connection.request("GET", path)
        assert connection.getresponse().status in (307, 404)
        connection.close()
