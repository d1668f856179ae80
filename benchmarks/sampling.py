"""Times sampling alone, beside transformers' `generate`, its continuous batching, and vLLM, on this machine's CPU.

    python benchmarks/sampling.py [--data FOLDER] [--vllm-python PATH] [--prompts 2 8] [--steps 5]

A step draws 8 replies of exactly 128 tokens to each of some GSM8K questions, in fp32 and at temperature 1. Each side is
a child process, one after the other, and gets the same new questions at each step. Its first step is a warm-up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from ctypes.util import find_library
from pathlib import Path
from statistics import median

from side_by_side import MODEL, listed, read_gsm8k
from transformers import AutoTokenizer

from ramet.model import model_files

SIDES = "ramet", "generate", "continuous", "vllm", "vllm_eager"


def run_side(side: str, python: str, model: Path, batches: list[list[list[int]]]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        job, log = Path(folder, "job.json"), Path(folder, "log")
        job.write_text(json.dumps({"side": side, "model": str(model), "batches": batches}))
        # ramet tunes glibc's allocator for itself, so the peers get a fast one too.
        allocator = {"LD_PRELOAD": found} if side != "ramet" and (found := find_library("tcmalloc_minimal")) else {}
        with log.open("w") as output:
            command = [python, Path(__file__).with_name("sampling_sides.py"), job]
            if subprocess.run(command, stdout=output, stderr=output, env=os.environ | allocator).returncode:
                raise SystemExit(f"{log.read_text()[-3000:]}\n{side} failed.")
        return json.loads(job.read_text())["seconds"][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with GSM8K's train.jsonl (default: the hub's)")
    parser.add_argument("--vllm-python", help="the Python of an environment that has vLLM (default: leave it out)")
    parser.add_argument("--prompts", type=int, nargs="+", default=[2, 8], help="questions per step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    args, model = parser.parse_args(), model_files.fetch(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(model)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for count in args.prompts:
        asked = [
            [{"role": "user", "content": row["question"]}] for row in read_gsm8k(args.data, count * (args.steps + 1))
        ]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        batches, seconds = [ids[start : start + count] for start in range(0, len(ids), count)], {}
        for side in args.sides:
            if python := args.vllm_python if side.startswith("vllm") else sys.executable:
                seconds[side] = run_side(side, python, model, batches)
                first = next(iter(seconds.values()))
                ratios = [theirs / ours for theirs, ours in zip(seconds[side], first, strict=True)]
                print(f"{count} x 8, {side}: {listed(seconds[side])} s; {median(ratios):.2f}x as long", flush=True)


if __name__ == "__main__":
    main()
