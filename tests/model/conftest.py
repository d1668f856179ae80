"""The fixture that runs a training case on one process or on several ranks."""

from functools import cache

import pytest

from ramet.cluster.ranks import Ranks
from tests.model.parallel import cases


@pytest.fixture(scope="session")
def run_on(tmp_path_factory):
    """Return a function that runs a `Case` on a number of ranks, and returns each rank's observations.

    Starting ranks takes many seconds, so the tests share one group for each number of ranks.
    """
    started = []

    @cache
    def ranks(count):
        started.append(Ranks.on_this_node(count, tmp_path_factory.mktemp("logs") / "test"))
        return started[-1]

    def run_on(count, case):
        try:
            if count == 1:
                return [cases.run_in_this_process(case)]
            return ranks(count).call(cases.run_on_rank, case)
        except Exception:
            ranks.cache_clear()  # Ranks that have failed take no more calls, so the next test needs new ones.
            raise

    yield run_on
    for group in started:
        group.close()
