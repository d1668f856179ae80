"""A checkpoint can be sealed and verified outside any run directory. tests/faults covers the checkpoints of runs."""

import pytest

from ramet.checkpoint.folder import manifest, read_state, verified_state, write_state
from ramet.errors import UserError


def test_a_sealed_folder_at_any_path_is_verified(tmp_path):
    weights = tmp_path / "tensors" / "weights"
    weights.parent.mkdir()
    weights.write_bytes(b"1234")
    write_state(tmp_path, {"step": 3} | manifest(tmp_path, known={}))
    assert verified_state(tmp_path)["step"] == 3

    weights.write_bytes(b"4321")
    assert read_state(tmp_path)["files"] == {"tensors/weights": 4}
    with pytest.raises(UserError, match=r"(?s)tensors/weights does not have the content.*no earlier checkpoint"):
        verified_state(tmp_path)
