"""Sources give the tasks that their config selects, in the right order and mixture, also after a resume."""

import pytest

from ramet.config.loader import load_dict
from ramet.errors import UserError
from ramet.orchestrate.config import TrainSources
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.source import Source, running_sources
from ramet.records import Episode, Group
from ramet.rollouts import Result
from tests.runs import source


def configured(tmp_path, iterator=False, seed=0, kind="train", **keys):
    """Return a source of 200 tasks, not yet started, and its config."""
    (config,) = load_dict(TrainSources, {"source": [source("named", workers=0, iterator=iterator) | keys]}).source
    return Source(kind, config, 2, seed, tmp_path / "log"), config


async def indices(tasks, epochs=1):
    """Take all the remaining tasks of a source, and return their indices."""
    found = []
    while instance := await tasks.next_task(epochs):
        found.append(instance.index)
    return found


@pytest.mark.parametrize("iterator", [False, True])
@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ({"skip": 197}, [197, 198, 199]),
        ({"include": {"idx": [150, "2:9:3"], "ids": ["task-70"]}}, [2, 5, 8, 70, 150]),
        (
            {"include": {"idx": [":90"]}, "exclude": {"idx": ["1:80"], "ids": ["task-81"]}, "skip": 1, "limit": 2},
            [80, 82],
        ),
    ],
)
async def test_select_applies_its_keys_in_order_in_every_epoch_and_after_a_resume(tmp_path, iterator, select, expected):
    (first, _), (resumed, _) = (configured(tmp_path, iterator, select=select | {"shuffle": False}) for _ in range(2))
    async with running_sources([first, resumed]):
        await first.next_task(2)
        await resumed.restore(first.state([]))
        assert await indices(first, 2) == await indices(resumed, 2) == (expected * 2)[1:]


async def test_training_shuffles_by_the_seed_what_skip_and_limit_chose_in_order(tmp_path):
    select = {"skip": 100, "limit": 50}
    settings = [{}, {}, {"seed": 1}, {"kind": "eval"}, {"iterator": True}]
    sources = [configured(tmp_path, select=select, **keys)[0] for keys in settings]
    async with running_sources(sources):
        first, again, other_seed, evaluated, iterated = [await indices(tasks, 2) for tasks in sources]
    chosen = list(range(100, 150))
    assert sorted(first[:50]) == sorted(first[50:]) == sorted(other_seed[:50]) == chosen
    assert chosen != first[:50] != first[50:]
    assert first == again != other_seed
    assert evaluated == iterated == chosen * 2


@pytest.mark.parametrize(
    ("sizes", "ratios", "strategy", "expected"),
    [
        ((20, 20), (9, 1), "all_exhausted", (180, 20)),
        ((90, 3), (9, None), "all_exhausted", (90, 10)),
        ((90, 20), (9, 1), "first_exhausted", (90, 10)),
        ((90, 10), (None, None), "all_exhausted", (90, 10)),
    ],
)
async def test_sources_keep_their_shares_to_the_end_of_an_epoch(tmp_path, sizes, ratios, strategy, expected):
    sources = dict(configured(tmp_path, select={"limit": n}, ratio=r) for n, r in zip(sizes, ratios, strict=True))
    major, minor = sources
    turns = []
    async with running_sources([major, minor]):
        mixture = Mixture(sources, 1, strategy)
        while turn := await mixture.next_task():
            turns.append(turn[0])
    assert (turns.count(major), turns.count(minor)) == expected
    assert all(turns[start : start + 10].count(minor) == 1 for start in range(0, len(turns), 10))
    assert mixture.total_episodes == 2 * len(turns)


@pytest.mark.parametrize(("strategy", "expected"), [("all_exhausted", 44), ("all_exhausted_without_replacement", 5)])
async def test_an_iterator_goes_round_again_unless_each_source_is_to_end_by_itself(tmp_path, strategy, expected):
    sources = dict(configured(tmp_path, True, select={"limit": 5}, ratio=ratio) for ratio in (9, 1))
    major, minor = sources
    turns = []
    async with running_sources([major, minor]):
        mixture = Mixture(sources, 1, strategy)
        while turn := await mixture.next_task():
            turns.append(turn[0])
    assert turns.count(minor) == 5 and turns.count(major) == pytest.approx(expected, rel=0.1)


async def test_a_shuffle_chooses_once_and_reorders_at_every_epoch(tmp_path):
    tasks, _ = configured(tmp_path, select={"shuffle": True, "limit": 20})
    async with running_sources([tasks]):
        taken = await indices(tasks, 2)
    assert len(set(taken)) == 20 and max(taken) > 20
    assert taken[:20] != taken[20:] and sorted(taken[:20]) == sorted(taken[20:])


@pytest.mark.parametrize(("tasks", "cause"), [({"ids": ["task-x"]}, "'task-x'"), ({"idx": [200]}, "only 200 tasks")])
async def test_selecting_a_task_that_does_not_exist_is_refused(tmp_path, tasks, cause):
    with pytest.raises(UserError, match=cause):
        async with running_sources([configured(tmp_path, select={"exclude": tasks})[0]]):
            pass


async def test_a_curriculum_takes_solved_tasks_by_their_pools_weight(tmp_path):
    tasks, config = configured(tmp_path, curriculum={})
    taken = []
    async with running_sources([tasks]):
        mixture = Mixture({tasks: config}, epochs=6)
        while turn := await mixture.next_task():
            _, instance = turn
            taken.append(instance)
            episode = Episode("", 0, outcome="ok", result=Result(1.0 if instance.index % 2 else 0.5))
            mixture.observe(tasks, instance, Group("", "train", "", {}, 0, "", 0, [episode]))
    later = [instance.index % 2 for instance in taken if instance.epoch]
    assert (len(taken) - len(later), later.count(0)) == (200, 500)
    assert later.count(1) == pytest.approx(0.2 * 500, abs=30)
    assert mixture.pop_skip_metrics()["curriculum/named/skipped/easy"] == 500 - later.count(1)


def test_shared_keys_are_defaults_unless_a_source_chooses_another_type():
    sources = [
        source("named", "plain"),
        source("named", "own", timeout={"idle": 7}) | {"sampling": {"top_k": 3}, "algo": {"type": "max_rl"}},
        source("named", "merged") | {"algo": {"length_weighted_baseline": True}},
    ]
    group = {
        "sampling": {"temperature": 0.5},
        "env": {"timeout": {"rollout": 9}},
        "algo": {"type": "grpo", "scale": "std"},
    }
    config = load_dict(TrainSources, group | {"source": sources})
    plain, own, merged = config.source
    assert (plain.sampling.temperature, own.sampling.temperature, own.sampling.top_k) == (0.5, 0.5, 3)
    assert (own.env.timeout.rollout, own.env.timeout.idle) == (9, 7)
    assert (plain.algo.scale, own.algo.type, merged.algo.scale) == ("std", "max_rl", "std")
    stored = config.model_dump(mode="json", context="stored")
    assert load_dict(TrainSources, stored) == config
    stored["sampling"]["temperature"] = 2
    assert load_dict(TrainSources, stored).source[1].sampling.temperature == 2


def test_a_stored_config_does_not_add_default_entries_to_a_source():
    own = source("named") | {"algo": {"roles": {"user": {}}}}
    config = load_dict(TrainSources, {"algo": {"type": "echo"}, "source": [own]})
    assert (config.source[0].algo.type, list(config.source[0].algo.roles)) == ("echo", ["user"])
    assert load_dict(TrainSources, config.model_dump(mode="json", context="stored")).source == config.source
