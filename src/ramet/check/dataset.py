"""The first rows of an SFT run, as the trainer would get them."""

from collections import Counter

from ramet.chat.renderer import Renderer
from ramet.check.report import Finding, Report, judged
from ramet.config.schemas import SFTConfig
from ramet.data.sft_dataset import open_sft_dataset
from ramet.monitor.formatting import mark_trained
from ramet.orchestrate.sft_loader import ModelLimits, SFTLoader
from ramet.records import Sample

ROWS = 512
SHOWN_ROWS = 2
LIMITS = {"cut": 0.1, "dropped": 0.05}
ADVICE = {
    "cut": "A cut row loses the end of its reply, and so does not teach the model to stop. Raise data.seq_len.",
    "dropped": "These rows are invalid, or have no token to train. Raise data.seq_len, or check data.loss_mask.",
}


def check_rows(config: SFTConfig, renderer: Renderer, limits: ModelLimits, report: Report) -> list[Sample]:
    dataset = open_sft_dataset(config.data, config.seed)
    loader = SFTLoader(config.data, dataset, renderer, limits)
    samples: list[Sample] = []
    counts: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    for number in range(min(ROWS, len(dataset))):
        row = loader.batch(number, number + 1)
        origin = dataset.location(dataset.row_number_at(0, number))
        fates = [fate for fate in LIMITS if row.row_counts[fate] and fate not in firsts]
        firsts |= dict.fromkeys(fates, origin)
        is_shown = row.samples and config.data.type != "fake" and (number < SHOWN_ROWS or fates)
        if is_shown and (preview := loader.preview(number)):
            cut = "cut by seq_len, " if row.row_counts["cut"] else ""
            text = "".join(mark_trained(*piece) for piece in preview[1]).rstrip()
            report.say(f"{origin}, {cut}with the trained tokens in ⟦ ⟧:\n{text}\n")
        samples += row.samples
        counts.update(row.row_counts)
    report.add(*(_share(fate, counts, firsts.get(fate)) for fate in LIMITS))
    return samples


def _share(fate: str, counts: Counter[str], first: str | None) -> Finding:
    share, limit = counts[fate] / counts["read"], LIMITS[fate]
    detail = f"{counts[fate]} of {counts['read']}, {share:.0%} (at most {limit:.0%})"
    return judged(f"rows {fate}", share <= limit, f"{detail}, first {first}" if first else detail, ADVICE[fate])
