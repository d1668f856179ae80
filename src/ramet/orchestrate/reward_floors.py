"""Gives a reward to the training episodes that did not finish: timeouts, and misses (replies that an SDK cannot use).

If those episodes were left out, the policy would pay nothing for hanging on the tasks that it finds hard. So they get
the *floor*. That is 0, unless their source has given negative rewards in the run, and then it is the lowest of those.
"""

from collections import defaultdict

from ramet.monitor.intervals import RewardRange
from ramet.records import Episode, Group
from ramet.rollouts import Result


class RewardFloors:
    """The range of the rewards that one training source has given so far, overall and for each seat (agent).

    The range covers the whole run, because one group is not enough. If its worst episodes hang, those that finish show
    only the good end of the range.
    """

    def __init__(self) -> None:
        self.rewards = RewardRange()
        self._seat_rewards: defaultdict[str, RewardRange] = defaultdict(RewardRange)

    def observe(self, group: Group) -> None:
        """Widen the ranges to include the rewards of a group's successful episodes."""
        for episode in group.successful:
            assert episode.reward is not None
            self.rewards.include([episode.reward])
            for seat, reward in episode.seat_rewards.items():
                self._seat_rewards[seat].include([reward])

    def score_unfinished(self, group: Group) -> None:
        """Give a group's timeouts and misses the floor as their result, so that algorithms train on them."""
        for episode in group.episodes:
            if episode.outcome in ("timeout", "miss"):
                episode.result = Result(self._floor(episode), passed=False)

    def state(self) -> dict[str, list[float] | dict[str, list[float]]]:
        """Return what a checkpoint stores. Its keys are the arguments of `restore`."""
        seats = {seat: rewards.extremes for seat, rewards in self._seat_rewards.items()}
        return {"rewards": self.rewards.extremes, "seats": seats}

    def restore(self, rewards: list[float], seats: dict[str, list[float]]) -> None:
        """Widen the ranges to include those that `state` returned for a checkpoint."""
        self.rewards.include(rewards)
        for seat, extremes in seats.items():
            self._seat_rewards[seat].include(extremes)

    def _floor(self, episode: Episode) -> float | dict[str, float]:
        """Return the reward of an unfinished episode. It has one for each seat if the source gives rewards by seat."""
        if not self._seat_rewards or not episode.own_turns:
            return self.rewards.floor
        return {turn.seat: min(self._seat_rewards[turn.seat].floor, self.rewards.floor) for turn in episode.own_turns}
