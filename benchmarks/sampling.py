"""Times sampling alone on this machine's CPU, beside transformers' `generate`, its continuous batching, and vLLM.

    python benchmarks/sampling.py [--data FOLDER] [--vllm-python PATH] [--prompts 2 8] [--steps 5]

A step samples 8 replies of exactly 128 tokens to each of some GSM8K questions, in fp32 and at temperature 1.
The libraries, or sides, run as child processes, one after the other. All get the same new questions at each step, and
the first step of each is a warm-up. Times are compared with those of the first side, which by default is ramet.
"""

import json
import os
import subprocess
import sys
import tempfile
from ctypes.util import find_library
from pathlib import Path
from statistics import median

from common import HERE, MODEL, argument_parser, format_numbers, hide_gpus
from sampling_sides import REPLIES, SIDES
from side_by_side import read_gsm8k, rows_of_step
from transformers import AutoTokenizer

from ramet.model import model_files

Prompts = list[list[int]]


def prompts_by_step(data: Path | None, model_folder: Path, prompts_per_step: int, steps: int) -> list[Prompts]:
    rows = read_gsm8k(data, prompts_per_step * steps)
    conversations = [[{"role": "user", "content": row["question"]}] for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
    return [rows_of_step(prompts, step, prompts_per_step) for step in range(1, steps + 1)]


def run_side(side: str, python: str, model_folder: Path, batches: list[Prompts]) -> list[float]:
    """Sample the batches in a child process, and return the seconds of each but the first."""
    environment = dict(os.environ)
    tcmalloc = find_library("tcmalloc_minimal")
    if tcmalloc and side != "ramet":  # ramet tunes glibc's allocator for itself, so the others get a fast one too.
        environment["LD_PRELOAD"] = tcmalloc
    with tempfile.TemporaryDirectory() as folder:
        job_file = Path(folder, "job.json")
        job_file.write_text(json.dumps({"side": side, "model": str(model_folder), "batches": batches}))
        log = Path(folder, "log")
        with log.open("w") as output:
            command = [python, HERE / "sampling_sides.py", job_file]
            child = subprocess.run(command, stdout=output, stderr=output, env=environment)
        if child.returncode:
            raise SystemExit(f"{log.read_text()[-3000:]}\n{side} failed.")
        return json.loads(job_file.read_text())["seconds"][1:]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--data", type=Path, help="a folder with GSM8K's train.jsonl (default: the hub's)")
    parser.add_argument("--vllm-python", help="the Python of an environment that has vLLM (default: leave it out)")
    parser.add_argument("--prompts", type=int, nargs="+", default=[2, 8], help="questions per step")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one warm-up")
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    args = parser.parse_args()
    hide_gpus()
    model_folder = model_files.fetch(MODEL)

    for count in args.prompts:
        batches = prompts_by_step(args.data, model_folder, count, args.steps + 1)
        baseline = None
        for side in args.sides:
            python = args.vllm_python if side.startswith("vllm") else sys.executable
            if python is None:
                continue
            seconds = run_side(side, python, model_folder, batches)
            baseline = baseline or seconds
            ratio = median(this / first for this, first in zip(seconds, baseline, strict=True))
            print(f"{count} x {REPLIES}, {side}: {format_numbers(seconds)} s; {ratio:.2f}x as long", flush=True)


if __name__ == "__main__":
    main()
