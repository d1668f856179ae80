"""Turns a step's groups into samples when they come from several sources, each of which has its own algorithm."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from ramet.algorithms.base import Algorithm
from ramet.algorithms.build import build_algorithm
from ramet.algorithms.config import AlgorithmConfig
from ramet.chat.renderer import Renderer
from ramet.records import Group, Sample, Scorer


class PerSourceAlgorithm:
    """Gives each group to the algorithm of its source.

    Sources with the same settings share one algorithm, so that its statistics are taken over all of their groups.
    """

    def __init__(
        self, configs: Mapping[str, AlgorithmConfig], policy: Scorer, renderer: Renderer, teachers: Mapping[str, Scorer]
    ) -> None:
        """`configs` has the algorithm of each source, by the source's name."""
        by_settings: dict[str, Algorithm] = {}
        self._algorithms: dict[str, Algorithm] = {}
        for source, config in configs.items():
            if repr(config) not in by_settings:
                by_settings[repr(config)] = build_algorithm(config, policy, renderer, teachers)
            self._algorithms[source] = by_settings[repr(config)]
        self.saved_state: dict[str, Any] = {}
        """What a checkpoint holds: each source's state, such as a running baseline, after the last finished step."""

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        """Return the token sequences to train on, with an advantage or a teacher's score on each trained token."""
        samples = []
        for algorithm in dict.fromkeys(self._algorithms.values()):
            its_groups = [group for group in groups if self._algorithms[group.source] is algorithm]
            if its_groups:
                samples += await algorithm.samples(its_groups)
        return samples

    def finish_batch(self) -> None:
        """Note that the latest samples have been trained on. If a step fails before this, its batch leaves no trace."""
        self.saved_state = deepcopy({source: algorithm.state for source, algorithm in self._algorithms.items()})

    def restore(self, saved_state: dict[str, Any]) -> None:
        self.saved_state = saved_state
        for source, algorithm in self._algorithms.items():
            algorithm.state |= deepcopy(saved_state.get(source, {}))
