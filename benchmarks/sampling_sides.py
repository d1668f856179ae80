"""One side of `sampling.py`: `python sampling_sides.py JOB.json` adds each step's seconds to that file.

A side is a function of the model's folder. It returns one of a step's prompts, which returns the length of every reply.
"""

import json
import os
import sys
import time
from pathlib import Path

REPLIES, NEW_TOKENS, SEQ_LEN = 8, 128, 1024


def ramet(folder):
    from ramet.model.device import Device
    from ramet.model.hf import load
    from ramet.records import Request
    from ramet.sample.config import EngineConfig
    from ramet.sample.engine.core import Engine

    path = Path(folder)
    model = load.load_model(folder, path, load.load_config(folder, path, SEQ_LEN), Device().torch_device)
    engine = Engine(model, EngineConfig(), SEQ_LEN, load.load_tokenizer(folder, path).decode)
    engine.publish(0)

    def sample(prompts):
        jobs = [engine.add(Request(prompt, NEW_TOKENS, seed=seed)) for seed, prompt in enumerate(prompts * REPLIES)]
        while engine.busy:
            engine.step()
        return [len(job.completion.token_ids) for job in jobs]

    return sample


def _hf_model(folder):
    """With no stop token, and without the top-k that `generate` applies unasked."""
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    return model


def generate(folder):
    import torch

    model = _hf_model(folder)

    def sample(prompts):
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        replies = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), num_return_sequences=REPLIES)
        return [len(reply) - width for reply in replies]

    return sample


def continuous(folder):
    from transformers import ContinuousBatchingConfig

    model = _hf_model(folder)
    model.generation_config.eos_token_id = -1
    # Small pages, so that siblings share most of their prompt.
    settings = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=1024)

    def sample(prompts):
        each = [prompt for prompt in prompts for _ in range(REPLIES)]
        outputs = model.generate_batch(each, model.generation_config, settings, warmup=False, persistent_manager=True)
        return [len(output.generated_tokens) for output in outputs.values()]

    return sample


def vllm(folder, eager=False):
    # Unless it is told, it keeps one core for its scheduler.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    model = LLM(folder, dtype="float32", enforce_eager=eager, max_model_len=SEQ_LEN, kv_cache_memory_bytes=2 * 10**9)
    settings = SamplingParams(n=REPLIES, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)

    def sample(prompts):
        answers = model.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return [len(reply.token_ids) for answer in answers for reply in answer.outputs]

    return sample


def vllm_eager(folder):
    return vllm(folder, eager=True)


def main(file: Path) -> None:
    job, seconds = json.loads(file.read_text()), []
    sample = {side.__name__: side for side in (ramet, generate, continuous, vllm, vllm_eager)}[job["side"]](
        job["model"]
    )
    for prompts in job["batches"]:
        started = time.perf_counter()
        lengths = sample(prompts)
        seconds.append(time.perf_counter() - started)
        if lengths != [NEW_TOKENS] * REPLIES * len(prompts):
            raise SystemExit(f"The replies have the lengths {lengths}, so the sides did not do the same work.")
    file.write_text(json.dumps(job | {"seconds": seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
