"""Renders the prompts of the built-in `dataset` environment before an RL run starts.

A prompt that the chat template refuses, or that leaves no room for a reply, would otherwise fail only when its turn
came. Other environments build their prompts in code, so those cannot be checked ahead.
"""

import asyncio
from collections.abc import Iterable

from ramet.chat.prompts import PromptOptions
from ramet.chat.renderer import Renderer
from ramet.config.schemas import RLConfig
from ramet.env.builtin.config import DatasetArgs
from ramet.env.builtin.dataset import DatasetTasks
from ramet.errors import UserError
from ramet.model import model_files
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.config import SourceConfig
from ramet.orchestrate.source import Source, chosen_indices
from ramet.recipes.preflight import is_on_the_hub

SAMPLE_ROWS = 1000
"""A dry run renders this many rows of a source, spread evenly."""
_ROWS_AT_A_TIME = 256
_ROWS_NAMED = 5
"""An error names this many of the rows at fault."""


async def check_prompts(config: RLConfig, sources: list[Source], renderer: Renderer, monitor: Monitor) -> None:
    """Render the rows that the run can reach. The sources must have been started."""
    for source in sources:
        if source.config.env.id != "dataset":
            continue
        indices = source.first_epoch_indices
        if source.kind == "train" and config.max_steps:
            indices = indices[: config.max_steps * config.orchestrator.batch_size // source.group_size]
        check = await asyncio.to_thread(_PromptCheck, source.config, renderer, config.seq_len)
        for start in range(0, len(indices), _ROWS_AT_A_TIME):
            monitor.set_activity(f"checking the prompts of source {source.name}")  # The watchdog sees this too.
            monitor.console.update_progress(completed=start, total=len(indices))
            await asyncio.to_thread(check.render, indices[start : start + _ROWS_AT_A_TIME])
        monitor.console.update_progress(completed=0)
        check.refuse_long_prompts()


def check_sample_of_prompts(config: RLConfig, offline: bool) -> list[str]:
    """Render a sample of the rows, where the model is on this machine. Return the checks that were skipped."""
    sources = [source for source in config.sources if source.env.id == "dataset"]
    sources = [source for source in sources if not (offline and is_on_the_hub(source.env.args["name"]))]
    if not sources:
        return []
    name = config.model.name
    if offline and not model_files.local_folder(name):
        return [f"that the prompts of `dataset` sources fit the chat template of {name}, and seq_len"]
    from ramet.runtime.tokenizer import load_renderer  # This imports torch, which other dry runs do without.

    renderer = load_renderer(name, model_files.fetch(name, weights=False), config.renderer)
    for source in sources:
        check = _PromptCheck(source, renderer, config.seq_len)
        ids = [task.get("id", index) for index, task in enumerate(check.tasks)] if source.select.by_id else ()
        seed = config.seed if source.select.seed is None else source.select.seed
        chosen = chosen_indices(source.select, len(check.tasks), ids, seed).tolist()
        check.render(chosen[:: 1 + len(chosen) // SAMPLE_ROWS])
        check.refuse_long_prompts()
    return []


class _PromptCheck:
    """Renders the prompts of one source, and collects those that are too long."""

    def __init__(self, source: SourceConfig, renderer: Renderer, seq_len: int) -> None:
        self._source = source
        self._renderer = renderer
        self._seq_len = seq_len
        self._args = DatasetArgs.model_validate(source.env.args)
        self.tasks = DatasetTasks(self._args)
        self._too_long: list[int] = []

    def render(self, indices: Iterable[int]) -> None:
        """Refuse a row that the chat template refuses, and note those that leave no room for a reply."""
        reader = self.tasks.reader
        options = PromptOptions(self._source.sampling.template_args)
        for index in indices:
            row = self.tasks[index]
            messages = reader.messages(reader.prompt(row), row, self.tasks.rows.folder)
            if any(isinstance(message["content"], list) for message in messages):
                continue  # An image would have to be loaded, or even downloaded, to count its tokens.
            try:
                prompt, _ = self._renderer.prompt(messages, reader.tools(row) or None, self._seq_len, (), options)
            except UserError as error:
                raise UserError(f"{self.tasks.location(index)}: {error}") from None
            if prompt is None or len(prompt) >= self._seq_len:
                self._too_long.append(index)

    def refuse_long_prompts(self) -> None:
        if self._too_long and self._args.long_prompts == "refuse":
            places = ", ".join(self.tasks.location(index) for index in sorted(self._too_long)[:_ROWS_NAMED])
            raise UserError(
                f"Source {self._source.name!r} has {len(self._too_long):,} prompt(s) that leave no room for a reply in "
                f"seq_len ({self._seq_len}), such as {places}.\nRaise seq_len, or set env.args.long_prompts = "
                '"fail" to let their episodes end in an error, so that they are not trained.'
            )
