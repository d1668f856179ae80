"""What becomes of a request that is being sampled when its client leaves, or when the weights change."""

import asyncio
import json

import pytest

from ramet.web.addresses import LOOPBACK, listen
from ramet.web.serving import serve_while
from tests import tiny
from tests.servers import KEY, read_metric

PROMPT = [5, 60, 7, 200, 31]


async def metric(server, name):
    return read_metric((await server.get("/metrics")).text, name)


async def generate(server, **params):
    body = {"token_ids": PROMPT, "sampling_params": {"logprobs": 0, "ignore_eos": True} | params}
    return (await server.post("/inference/v1/generate", json=body)).json()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_cache(local_server, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 500, "n": 8, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"

    async def send_and_leave(port):
        _, connection = await asyncio.open_connection(LOOPBACK, port)
        connection.write(f"{head}\r\n\r\n{body}".encode())
        await local_server.wait_for_steps(3)
        # During a pause, the cache cannot be freed by finishing.
        await local_server.post("/pause")
        assert await metric(local_server, "vllm:num_requests_running") == 8
        assert await metric(local_server, "vllm:kv_cache_usage_perc") > 0
        connection.close()
        await local_server.wait_until_idle()
        assert await metric(local_server, "vllm:num_requests_running") == 0
        assert await metric(local_server, "vllm:kv_cache_usage_perc") == 0

    with listen(LOOPBACK) as listener:
        await serve_while(local_server.app, listener, send_and_leave(listener.getsockname()[1]))


async def test_a_request_survives_an_update_and_records_both_versions(local_server, tmp_path):
    other_model = tiny.save(tmp_path, seed=1)
    await local_server.post("/update_weight_version", json={"new_version": "3"})
    in_flight = asyncio.create_task(generate(local_server, max_tokens=200))
    await local_server.wait_for_steps(4)
    await local_server.post("/pause?mode=keep&clear_cache=false")
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(other_model)}}
    (await local_server.post("/collective_rpc", json=reload)).raise_for_status()
    await local_server.post("/update_weight_version", json={"new_version": "4"})
    await local_server.post("/resume")
    old, new = (await in_flight)["choices"][0]["weight_versions"]
    assert (old["version"], old["start"]) == ("3", 0)
    assert (new["version"], new["start"], new["end"]) == ("4", old["end"], 200)

    # This request has the same prompt, so a cache entry of the old weights would show.
    answer = await generate(local_server, max_tokens=8, prompt_logprobs=0)
    (choice,) = answer["choices"]
    scored = [entry["logprob"] for entries in answer["prompt_logprobs"][1:] for entry in entries.values()]
    sampled = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    expected = tiny.hf_logprobs(tiny.hf_model(other_model), PROMPT + choice["token_ids"])
    assert scored + sampled == pytest.approx(expected.tolist(), abs=1e-4)
