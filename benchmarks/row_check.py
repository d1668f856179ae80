"""Times the check of an SFT run's rows before its first step, for a new run and for a resumed one.

    python benchmarks/row_check.py [--rows 20000 200000]

Each row is a conversation of two questions and two answers, of about 220 tokens in all, in SmolLM2's chat template.
The check runs as in `ramet sft`, but in a process that loads no weights, so that the check's own memory shows.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from common import MODEL, argument_parser, english_words
from measure import run_for_peak_memory

WORDS_BY_TURN = [("user", 20), ("assistant", 60)] * 2


def write_rows(file: Path, count: int) -> None:
    words = english_words()
    rng = random.Random(0)
    with file.open("w", encoding="utf-8") as stream:
        for _ in range(count):
            messages = [{"role": role, "content": " ".join(rng.choices(words, k=size))} for role, size in WORDS_BY_TURN]
            stream.write(json.dumps({"messages": messages}) + "\n")


def check_twice(file: Path) -> list[float]:
    """In the child, read and check the file as a new run does, and then as a resumed one. Return the two times."""
    from ramet.config.loader import load_dict
    from ramet.config.schemas import SFTConfig
    from ramet.model import model_files
    from ramet.monitor.monitor import Monitor
    from ramet.recipes.sft_data import SFTData, model_limits
    from ramet.rundir.run_directory import RunDirectory
    from ramet.system.signals import run_to_completion

    config = load_dict(SFTConfig, {"model": {"name": MODEL}, "data": {"name": str(file)}})
    model_folder = model_files.fetch(MODEL, weights=False)
    model_limits(config, model_folder)  # This imports torch, which a run needs anyway, so it is not timed.
    monitor = Monitor(RunDirectory(file.parent, "sft"), config)
    checkpoint_state = None
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        data = SFTData(config)
        checked = run_to_completion(data.check(model_folder, checkpoint_state, monitor))
        checkpoint_state = {"fingerprint": data.train.fingerprint, "checked": checked}
        seconds.append(time.perf_counter() - started)
    monitor.close()
    return seconds


def measure(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        log = Path(folder, "check.log")
        write_rows(file, rows)
        peak_bytes = run_for_peak_memory([sys.executable, __file__, "--child", str(file)], log)
        *_, summary, result = log.read_text(encoding="utf-8").splitlines()
    new, resumed = json.loads(result)
    print(f"{rows:,} rows: {new:.1f} s, and {resumed:.1f} s on a resume. Peak memory {peak_bytes / 1e6:.0f} MB.")
    print(f"  {summary}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000], help="each size is measured")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(check_twice(args.child)))
        return
    for rows in args.rows:
        measure(rows)


if __name__ == "__main__":
    main()
