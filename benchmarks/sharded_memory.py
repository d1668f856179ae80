"""Measures the peak memory of a rank over a whole `ramet sft` run: loading, two steps, a checkpoint and the export.

    python benchmarks/sharded_memory.py [--ranks 1 2 4] [--layers 32]

The model is a random Llama of 440 million weights, and the batch is small, so the weights and AdamW's state dominate.
"""

import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from common import MODEL, argument_parser, ramet_command
from measure import memory_status_bytes
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

POLL_SECONDS = 0.2


def save_model(folder: Path, layers: int) -> None:
    config = LlamaConfig(
        vocab_size=2048, hidden_size=1024, intermediate_size=3072, num_hidden_layers=layers, num_attention_heads=16
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def peak_bytes_of_a_rank(folder: Path, ranks: int) -> int:
    """Run SFT on that many ranks, and return the highest resident memory that any of them reaches."""
    config = {
        "max_steps": 2,
        "output_dir": str(folder / "runs"),
        "model": {"name": str(folder / "model")},
        "deployment": {"num_train_devices": ranks},
        "data": {"type": "fake", "batch_size": 4, "seq_len": 16},
    }
    launcher = psutil.Popen(ramet_command("sft", config, folder / "sft.json"), stdout=subprocess.DEVNULL)
    peak = 0
    while launcher.poll() is None:
        with suppress(psutil.Error, OSError):  # A process may just have ended.
            # A single rank runs in the launcher itself.
            processes = launcher.children(recursive=True) if ranks > 1 else [launcher]
            for process in processes:
                peak = max(peak, memory_status_bytes(process.pid, "VmHWM"))
        time.sleep(POLL_SECONDS)
    if launcher.returncode:
        raise SystemExit(f"The run on {ranks} ranks failed.")
    shutil.rmtree(folder / "runs")
    return peak


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4], help="each number is a run of its own")
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    baseline = args.ranks[0]
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"), args.layers)
        for ranks in args.ranks:
            peaks[ranks] = peak_bytes_of_a_rank(Path(folder), ranks)
            share = peaks[ranks] / peaks[baseline]
            print(f"{ranks} ranks: {peaks[ranks] / 1e9:.2f} GB each, {share:.0%} of that with {baseline}")


if __name__ == "__main__":
    main()
