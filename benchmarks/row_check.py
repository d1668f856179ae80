"""Times the check of SFT's rows before step 1, at two sizes, and on a resume.

Each row is a conversation of two questions and two answers, of about 220 tokens in all, in SmolLM2's chat template.
The check runs as in `ramet sft`, in a process that loads no weights, so that its own memory shows.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from measure import run_for_peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_rows(file: Path, count: int) -> None:
    words = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8").split()
    words = [word for word in words if word.isalpha()]
    generator = random.Random(0)
    with file.open("w", encoding="utf-8") as stream:
        for _ in range(count):
            turns = [("user", 20), ("assistant", 60)] * 2
            messages = [{"role": role, "content": " ".join(generator.choices(words, k=size))} for role, size in turns]
            stream.write(json.dumps({"messages": messages}) + "\n")


def check_twice(file: Path) -> None:
    """Read and check the file as a new run does, and then as a resumed one. Print the seconds of each."""
    from ramet.config.loader import load_dict
    from ramet.config.schemas import SFTConfig
    from ramet.model import model_files
    from ramet.monitor.monitor import Monitor
    from ramet.recipes.sft_data import SFTData, model_limits
    from ramet.rundir.run_directory import RunDirectory
    from ramet.system.signals import run_to_completion

    config = load_dict(SFTConfig, {"model": {"name": MODEL}, "data": {"name": str(file)}})
    origin = model_files.fetch(MODEL, weights=False)
    model_limits(config, origin)
    monitor = Monitor(RunDirectory(file.parent, "sft"), config)
    state = None
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        data = SFTData(config)
        checked = run_to_completion(data.check(origin, state, monitor))
        state = {"fingerprint": data.train.fingerprint, "checked": checked}
        seconds.append(time.perf_counter() - started)
    monitor.close()
    print(json.dumps(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--check", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.check:
        check_twice(options.check)
        return
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.jsonl")
            log = Path(folder, "check.log")
            write_rows(file, count)
            peak = run_for_peak_memory([sys.executable, __file__, "--check", str(file)], log)
            *said, result = log.read_text(encoding="utf-8").splitlines()
            first, resumed = json.loads(result)
            print(f"{count:,} rows: {first:.1f} s, and {resumed:.1f} s on a resume. Peak memory {peak / 1e6:.0f} MB.")
            print(f"  {said[-1]}")


if __name__ == "__main__":
    main()
