"""Two ranks treat a head that is tied to the embedding as one process does, however the model's files store it."""

from dataclasses import replace

import pytest

from tests import tiny
from tests.model.hf import source_models
from tests.model.lora.adapter_helpers import logits
from tests.model.parallel.cases import Case, batch


@pytest.mark.parametrize("kind", source_models.TIES)
def test_two_ranks_train_resume_and_export_the_head_that_one_does(run_on, tmp_path, kind):
    first = Case(source_models.with_ties(tmp_path / "origin", kind), batches=[batch("sft")])
    run_on(1, replace(first, export=tmp_path / "one"))
    run_on(2, replace(first, save=tmp_path / "checkpoint"))
    run_on(2, replace(first, batches=[], resume=tmp_path / "checkpoint", export=tmp_path / "two"))
    one, two, origin = (logits(tiny.hf_model(tmp_path / name)) for name in ("one", "two", "origin"))
    assert tiny.relative_error(two, one) < 1e-3 < 1e-2 < tiny.relative_error(two, origin)
