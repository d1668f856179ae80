"""Peak memory per rank of a whole `ramet sft` run: loading, two AdamW steps, a checkpoint and the export.

    python benchmarks/sharded_memory.py [--ranks 1 2 4]

The model is a random Llama of 440 million weights, and the batch is small, so weights and optimizer state dominate.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 32, "num_attention_heads": 16}


def save_model(folder: Path) -> None:
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=2048, **SIZES), dtype=torch.bfloat16).save_pretrained(
        folder
    )
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


def peak_of_ranks(folder: Path, ranks: int) -> int:
    """The largest high-water mark of resident memory among them. One rank runs in the launcher itself."""
    config = {
        "max_steps": 2,
        "output_dir": str(folder / "runs"),
        "model": {"name": str(folder / "model")},
        "deployment": {"num_train_devices": ranks},
        "data": {"type": "fake", "batch_size": 4, "seq_len": 16},
    }
    (folder / "sft.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "ramet", "sft", "@", folder / "sft.json"]
    launcher, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while launcher.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            for process in launcher.children(recursive=True) if ranks > 1 else [launcher]:
                if mark := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = max(peak, 1024 * int(mark[1]))
        time.sleep(0.2)
    if launcher.returncode:
        raise SystemExit(f"The run on {ranks} ranks failed.")
    shutil.rmtree(folder / "runs")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    counts, peaks = parser.parse_args().ranks, []
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"))
        for ranks in counts:
            peaks.append(peak_of_ranks(Path(folder), ranks))
            print(f"{ranks} ranks: {peaks[-1] / 1e9:.2f} GB each, {peaks[-1] / peaks[0]:.0%} of that with {counts[0]}")


if __name__ == "__main__":
    main()
