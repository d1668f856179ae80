from ramet.algorithms.grpo import grpo
from ramet.records import Episode, Group


def advantages(*rewards):
    episodes = [Episode(str(n), 0, outcome="error" if r is None else "ok", reward=r) for n, r in enumerate(rewards)]
    grpo(Group("group", "train", "source", {}, 0, "", 0, episodes))
    return [episode.advantage for episode in episodes]


def test_a_failure_leaves_its_group():
    assert advantages(1.0, 0.0, None) == [0.5, -0.5, None]


def test_equal_rewards_give_exactly_zero():
    assert advantages(*[0.35] * 8) == [0] * 8
    assert advantages(*[0.1] * 3) == [0] * 3
