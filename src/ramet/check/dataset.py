"""The checks of SFT data in `ramet check`: how many of the first rows are cut or dropped, and what they look like.

The rows go through the same loader as in a run, in the order in which they would be trained.
"""

from collections import Counter

from ramet.chat.renderer import Renderer
from ramet.check.report import Finding, Report, judged
from ramet.config.schemas import SFTConfig
from ramet.data.sft_dataset import open_sft_dataset
from ramet.monitor.formatting import mark_trained
from ramet.orchestrate.sft_loader import ModelLimits, SFTLoader
from ramet.records import Sample

COUNTED_ROWS = 512
SHOWN_ROWS = 2
MAX_SHARE = {"cut": 0.1, "dropped": 0.05}
"""The largest fraction of rows that may be cut by `data.seq_len`, and the largest that may be dropped."""
ADVICE = {
    "cut": "A cut row loses the end of its reply, and so does not teach the model to stop. Raise data.seq_len.",
    "dropped": "These rows are invalid, or have no token to train. Raise data.seq_len, or check data.loss_mask.",
}


def check_rows(config: SFTConfig, renderer: Renderer, limits: ModelLimits, report: Report) -> list[Sample]:
    """Report on the first rows of the dataset, and return their training samples for the later checks.

    The first few rows are printed, and so is the first row that is cut.
    """
    dataset = open_sft_dataset(config.data, config.seed)
    loader = SFTLoader(config.data, dataset, renderer, limits)
    samples: list[Sample] = []
    counts: Counter[str] = Counter()
    first_location: dict[str, str] = {}
    for index in range(min(COUNTED_ROWS, len(dataset))):
        batch = loader.batch(index, index + 1)
        samples += batch.samples
        counts.update(batch.row_counts)

        location = dataset.location(dataset.row_number_at(0, index))
        new_problems = [problem for problem in MAX_SHARE if batch.row_counts[problem] and problem not in first_location]
        for problem in new_problems:
            first_location[problem] = location
        if batch.samples and config.data.type != "fake" and (index < SHOWN_ROWS or new_problems):
            label = f"{location}, cut by seq_len" if batch.row_counts["cut"] else location
            _show_row(loader, index, label, report)

    for problem in MAX_SHARE:
        report.add(_check_share(problem, counts, first_location.get(problem)))
    return samples


def _show_row(loader: SFTLoader, index: int, label: str, report: Report) -> None:
    """Print a row as the trainer gets it, with its trained tokens marked."""
    preview = loader.preview(index)
    if preview:
        _, pieces = preview
        text = "".join(mark_trained(piece, is_trained) for piece, is_trained in pieces).rstrip()
        report.print(f"{label}, with the trained tokens in ⟦ ⟧:\n{text}\n")


def _check_share(problem: str, counts: Counter[str], first_location: str | None) -> Finding:
    """Return the finding on how many rows were "cut", or on how many were "dropped"."""
    share = counts[problem] / counts["read"]
    limit = MAX_SHARE[problem]
    detail = f"{counts[problem]} of {counts['read']}, {share:.0%} (at most {limit:.0%})"
    if first_location:
        detail += f", first {first_location}"
    return judged(f"rows {problem}", share <= limit, detail, ADVICE[problem])
