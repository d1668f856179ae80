from functools import cache

import pytest

from ramet.cluster.ranks import Ranks
from tests import tiny
from tests.sharded import cases


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    models = cases.MODELS.items()
    return {name: tiny.save(tmp_path_factory.mktemp(name), family, **sizes) for name, (family, sizes) in models}


@pytest.fixture(scope="session")
def run_on(tmp_path_factory):
    """(count, case) -> what each rank saw. A launch takes many seconds, so there is one for each count."""
    launched = []

    @cache
    def ranks(count):
        launched.append(Ranks.on_this_node(count, tmp_path_factory.mktemp("logs") / "test"))
        return launched[-1]

    def run_on(count, case):
        try:
            return [cases.alone(case)] if count == 1 else ranks(count).call(cases.on_ranks, case)
        except Exception:
            ranks.cache_clear()  # a failure ends those ranks, and must not fail the next test too
            raise

    yield run_on
    for group in launched:
        group.close()
