"""The reward that training gives to a timeout or a miss: the lowest that its source has given, and at most 0."""

from collections import defaultdict

from ramet.monitor.intervals import RewardRange
from ramet.records import Episode, Group
from ramet.rollouts import Result


class RewardFloors:
    """The rewards that one training source has given so far.

    The group alone would not do. Where the worst episodes hang, those that finish show only the good end of the range.
    """

    def __init__(self) -> None:
        self.rewards = RewardRange()
        self._seats: defaultdict[str, RewardRange] = defaultdict(RewardRange)

    def observe(self, group: Group) -> None:
        for episode in group.successful:
            assert episode.reward is not None
            self.rewards.include([episode.reward])
            for seat, reward in episode.seat_rewards.items():
                self._seats[seat].include([reward])

    def score_unfinished(self, group: Group) -> None:
        """Give the group's timeouts and misses a result, by which algorithms take them as members of the group."""
        for episode in group.episodes:
            if episode.outcome in ("timeout", "miss"):
                episode.result = Result(self._floor(episode), passed=False)

    def state(self) -> dict[str, list[float] | dict[str, list[float]]]:
        return {"rewards": self.rewards.extremes, "seats": {seat: own.extremes for seat, own in self._seats.items()}}

    def restore(self, rewards: list[float], seats: dict[str, list[float]]) -> None:
        self.rewards.include(rewards)
        for seat, extremes in seats.items():
            self._seats[seat].include(extremes)

    def _floor(self, episode: Episode) -> float | dict[str, float]:
        if not (self._seats and episode.own_turns):
            return self.rewards.floor
        return {turn.seat: min(self._seats[turn.seat].floor, self.rewards.floor) for turn in episode.own_turns}
