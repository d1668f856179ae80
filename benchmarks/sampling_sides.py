"""Runs one side of `sampling.py`: `python sampling_sides.py JOB.json` samples, and adds each step's time to that file.

Each side imports its library only when it is loaded, since vLLM runs in a Python environment of its own.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

REPLIES = 8
NEW_TOKENS = 128
SEQ_LEN = 1024

SampleFunction = Callable[[list[list[int]]], list[int]]
"""Samples `REPLIES` replies to each prompt of a step, and returns the length of every reply."""


def load_ramet(folder: str) -> SampleFunction:
    """Load ramet's engine. It is used without a `Session`, which would end a reply at its stop token."""
    from ramet.model.device import Device
    from ramet.model.hf import load
    from ramet.records import Request
    from ramet.sample.config import EngineConfig
    from ramet.sample.engine.core import Engine

    path = Path(folder)
    hf_config = load.load_config(folder, path, SEQ_LEN)
    model = load.load_model(folder, path, hf_config, Device().torch_device)
    engine = Engine(model, EngineConfig(), SEQ_LEN, load.load_tokenizer(folder, path).decode)
    engine.publish(0)

    def sample(prompts):
        sequences = []
        for seed, prompt in enumerate(prompts * REPLIES):
            sequences.append(engine.add(Request(prompt, NEW_TOKENS, seed=seed)))
        while engine.busy:
            engine.step()
        return [len(sequence.completion.token_ids) for sequence in sequences]

    return sample


def load_hf_model(folder: str):
    """Load the transformers model with no stop token, and without the top-k that `generate` applies by default."""
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    return model


def load_generate(folder: str) -> SampleFunction:
    import torch

    model = load_hf_model(folder)

    def sample(prompts):
        width = max(len(prompt) for prompt in prompts)
        left_padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = (left_padded >= 0).long()
        sequences = model.generate(left_padded.clamp(min=0), attention_mask=mask, num_return_sequences=REPLIES)
        return [len(sequence) - width for sequence in sequences]

    return sample


def load_continuous_batching(folder: str) -> SampleFunction:
    from transformers import ContinuousBatchingConfig

    model = load_hf_model(folder)
    model.generation_config.eos_token_id = -1
    # The pages are small, so that the replies to one prompt share most of it.
    settings = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=1024)

    def sample(prompts):
        inputs = [prompt for prompt in prompts for _ in range(REPLIES)]
        outputs = model.generate_batch(inputs, model.generation_config, settings, warmup=False, persistent_manager=True)
        return [len(output.generated_tokens) for output in outputs.values()]

    return sample


def load_vllm(folder: str, eager: bool) -> SampleFunction:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"  # By default, vLLM keeps one core for its scheduler.
    from vllm import LLM, SamplingParams

    model = LLM(folder, dtype="float32", enforce_eager=eager, max_model_len=SEQ_LEN, kv_cache_memory_bytes=2 * 10**9)
    settings = SamplingParams(n=REPLIES, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)

    def sample(prompts):
        answers = model.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return [len(reply.token_ids) for answer in answers for reply in answer.outputs]

    return sample


SIDES = {
    "ramet": load_ramet,
    "generate": load_generate,
    "continuous": load_continuous_batching,
    "vllm": partial(load_vllm, eager=False),
    "vllm_eager": partial(load_vllm, eager=True),
}


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    load_side = SIDES[job["side"]]
    sample = load_side(job["model"])
    seconds = []
    for prompts in job["batches"]:
        started = time.perf_counter()
        lengths = sample(prompts)
        seconds.append(time.perf_counter() - started)
        if lengths != [NEW_TOKENS] * REPLIES * len(prompts):
            raise SystemExit(f"The replies have the lengths {lengths}, so the sides did not do the same work.")
    job_file.write_text(json.dumps(job | {"seconds": seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
