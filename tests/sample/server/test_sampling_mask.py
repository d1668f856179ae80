"""The token route lists every id of a sampling mask, as vLLM does, unless the client asks for the compact form."""

from tests import tiny
from tests.servers import serving


def test_a_large_mask_is_listed_unless_the_client_takes_its_size(tmp_path):
    body = {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2, "top_k": 900, "seed": 1, "ignore_eos": True}}
    with serving(tiny.save(tmp_path, vocab_size=1000), "--inference.kv_cache_tokens", "4096") as server:
        (listed,) = server.post("/inference/v1/generate", json=body).json()["choices"]
        body["compact_sampling_mask"] = True
        (compact,) = server.post("/inference/v1/generate", json=body).json()["choices"]
    assert [len(set(ids)) for ids in listed["sampling_mask"]] == [900, 900]
    assert compact["sampling_mask"] == [[-900, token] for token in listed["token_ids"]]
