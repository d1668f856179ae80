"""Baselines for episodes with several agents, whose seats need not be equally well paid."""

from collections import defaultdict
from collections.abc import Sequence

from ramet.algorithms.base import Algorithm, Play, credit, plays
from ramet.algorithms.config import HierarchicalGRPOConfig, RAEConfig
from ramet.algorithms.grpo import centred
from ramet.records import Group, Sample


class RAE(Algorithm):
    """The baseline is a moving average per source and seat."""

    def __init__(self, config: RAEConfig) -> None:
        super().__init__()
        self._decay = config.decay

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            baselines = self.state.setdefault(group.source, {})
            for play in plays(group):
                baseline = baselines.get(play.seat, 0.0)
                samples += credit([play], [play.reward - baseline])
                baselines[play.seat] = self._decay * baseline + (1 - self._decay) * play.reward
        return samples


class HierarchicalGRPO(Algorithm):
    """The seats in `episode_agents` are compared with each other in their episode, and any other with itself."""

    def __init__(self, config: HierarchicalGRPOConfig) -> None:
        super().__init__()
        self._episode_agents = set(config.episode_agents)

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        peers: dict[tuple[str, str, str], list[Play]] = defaultdict(list)
        for group in groups:
            for play in plays(group):
                among = ("episode", play.episode.id) if play.seat in self._episode_agents else ("seat", play.seat)
                peers[group.id, *among].append(play)
        return [s for played in peers.values() for s in credit(played, centred([play.reward for play in played]))]
