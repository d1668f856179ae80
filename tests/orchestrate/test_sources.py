import pytest

from ramet.errors import UserError
from ramet.launch.loader import load_dict
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.source import Source, started
from ramet.orchestrate.source_config import TrainSources
from ramet.records import Episode, Group
from ramet.rollouts import Result
from tests.runs import source


def configured(tmp_path, iterator=False, **keys):
    (config,) = load_dict(TrainSources, {"source": [source("named", workers=0, iterator=iterator) | keys]}).source
    return Source("train", config, 2, 0, tmp_path / "log"), config


async def indices(tasks, epochs=1):
    found = []
    while draw := await tasks.draw(epochs):
        found.append(draw.index)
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
    (first, _), (resumed, _) = (configured(tmp_path, iterator, select=select) for _ in range(2))
    async with started([first, resumed]):
        await first.draw(2)
        await resumed.restore(first.state([]))
        assert await indices(first, 2) == await indices(resumed, 2) == (expected * 2)[1:]


async def test_a_shuffle_chooses_once_and_reorders_at_every_epoch(tmp_path):
    tasks, _ = configured(tmp_path, select={"shuffle": True, "limit": 20})
    async with started([tasks]):
        drawn = await indices(tasks, 2)
    assert len(set(drawn)) == 20 and max(drawn) > 20
    assert drawn[:20] != drawn[20:] and sorted(drawn[:20]) == sorted(drawn[20:])


@pytest.mark.parametrize(("tasks", "cause"), [({"ids": ["task-x"]}, "'task-x'"), ({"idx": [200]}, "only 200 tasks")])
async def test_selecting_a_task_that_does_not_exist_is_refused(tmp_path, tasks, cause):
    with pytest.raises(UserError, match=cause):
        async with started([configured(tmp_path, select={"exclude": tasks})[0]]):
            pass


async def test_a_curriculum_takes_solved_tasks_by_their_pools_weight(tmp_path):
    tasks, config = configured(tmp_path, curriculum={})
    mixture, drawn = Mixture({tasks: config}, epochs=6), []
    async with started([tasks]):
        while turn := await mixture.draw():
            drawn.append(draw := turn[1])
            episode = Episode("", 0, outcome="ok", result=Result(1.0 if draw.index % 2 else 0.5))
            mixture.learn(tasks, draw, Group("", "train", "", {}, 0, "", 0, [episode]))
    later = [draw.index % 2 for draw in drawn if draw.epoch]
    assert (len(drawn) - len(later), later.count(0)) == (200, 500)
    assert later.count(1) == pytest.approx(0.2 * 500, abs=30)
    assert mixture.skipped()["curriculum/named/skipped/easy"] == 500 - later.count(1)


def test_a_groups_keys_are_defaults_and_a_block_of_another_type_stands_alone():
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


def test_a_stored_config_does_not_add_the_groups_default_entries_to_a_source():
    own = source("named") | {"algo": {"roles": {"user": {}}}}
    config = load_dict(TrainSources, {"algo": {"type": "echo"}, "source": [own]})
    assert (config.source[0].algo.type, list(config.source[0].algo.roles)) == ("echo", ["user"])
    assert load_dict(TrainSources, config.model_dump(mode="json", context="stored")).source == config.source
