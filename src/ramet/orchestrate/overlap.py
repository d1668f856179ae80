"""Keeps the tasks of eval sources out of training, so that an evaluation measures generalisation.

Before the first step, `hold_out_eval_tasks` compares the training tasks with the eval tasks, and refuses a run in which
they overlap. A few coincidences are tolerated. During training, the `Mixture` asks `HeldOutTasks` about every task that
it takes, and so skips those coincidences, and any shared task that the first comparison did not reach.

Tasks are compared by *keys*, which are hashes of the parts that make a task what it is. `_TaskKeys` computes them.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import aclosing
from typing import NamedTuple

from ramet.data.sft_dataset import SFTDataset
from ramet.env.builtin.config import BUILTINS, DatasetArgs
from ramet.env.builtin.prompts import PromptReader
from ramet.env.tasks import task_hash
from ramet.errors import UserError
from ramet.orchestrate.source import Source, TaskInstance
from ramet.rollouts import Message, Task
from ramet.system import clock

logger = logging.getLogger(__name__)

MAX_SHARED_FRACTION = 0.01
"""Up to this share of each source's tasks may be shared, as those of a benchmark and a large corpus often are."""
MAX_SHARED_FRACTION_OF_PUZZLES = 0.75
"""Up to this share of generated training puzzles may also have been generated from the eval source's other seed."""
MAX_SCAN_SECONDS = 10
"""Before the first step, a training source is compared for at most this long, because it may be slow to generate."""
MAX_SCANNED_ITERATOR_TASKS = 10_000
"""Before the first step, at most this many tasks of an iterator are compared, because it may be endless."""

_LABEL_FIELDS = frozenset({"id", "idx", "index", "uid", "uuid", "task_id", "split"})
"""These fields only label a task, so two tasks that differ in nothing else are the same."""
_HOW_TO_ALLOW = "To evaluate on training tasks on purpose, set allow_overlap = true on the eval source."

TaskId = str | int


class _SharedTask(NamedTuple):
    """The ids under which a training source and an eval source have the same task."""

    train_id: TaskId
    eval_id: TaskId


class HeldOutTasks:
    """The tasks that must not be trained on: those of every eval source that does not set `allow_overlap`."""

    def __init__(self) -> None:
        self._ids_by_key: dict[Source, dict[str, TaskId]] = {}
        """For each eval source, this maps a key to the id of the task that has it."""
        self._task_counts: Counter[Source] = Counter()
        self._train_keys: dict[Source, _TaskKeys] = {}

    async def add_eval_source(self, source: Source) -> None:
        """Read all the tasks of an eval source and hold them out, unless the source allows an overlap."""
        if getattr(source.config, "allow_overlap", True):
            return
        task_keys = _TaskKeys(source)
        ids_by_key: dict[str, TaskId] = {}
        ids_by_content: dict[str, TaskId] = {}
        async for instance in source.preview():
            self._task_counts[source] += 1
            ids_by_key[task_keys.main_key(instance)] = instance.id
            content_key = _content_key(instance.task)
            if content_key:
                ids_by_content[content_key] = instance.id
        # If most tasks differ only in their labels, then the label is what tells the environment which task to run,
        # and equal content does not mean the same task.
        if 2 * len(ids_by_content) > self._task_counts[source]:
            ids_by_key |= ids_by_content
        self._ids_by_key[source] = ids_by_key

    def contains(self, source: Source, instance: TaskInstance) -> bool:
        """Return whether a task of a training source is also a held-out task."""
        return bool(self._ids_by_key and self._find(source, instance))

    async def check_train_source(self, source: Source) -> None:
        """Raise a `UserError` if a training source overlaps with an eval source, and warn of mere coincidences."""
        if not self._ids_by_key:
            return
        shared: dict[Source, list[_SharedTask]] = defaultdict(list)
        compared = 0
        deadline = clock.now() + MAX_SCAN_SECONDS
        async with aclosing(source.preview()) as instances:
            async for instance in instances:
                compared += 1
                for eval_source, eval_id in self._find(source, instance).items():
                    shared[eval_source].append(_SharedTask(instance.id, eval_id))
                if clock.now() > deadline or (source.size is None and compared == MAX_SCANNED_ITERATOR_TASKS):
                    break
        for eval_source, tasks in shared.items():
            self._judge_overlap(source, eval_source, tasks, compared)

    @property
    def has_prompts(self) -> bool:
        """Whether the prompts of any held-out tasks are known. Only those of built-in environments are."""
        return any(source.config.env.id in BUILTINS for source in self._ids_by_key)

    def check_examples(self, examples: SFTDataset) -> None:
        """Raise a `UserError` if a row of an SFT dataset answers the prompt of a held-out task."""
        if not self.has_prompts:
            return
        for number in range(examples.row_count):
            try:
                example = examples.row(number)
            except UserError:
                # The row check (row_check.py) reports or drops an invalid row.
                continue
            if not (example.messages and example.trained):
                continue
            for key in _answered_prompt_keys(example.messages):
                for source, ids_by_key in self._ids_by_key.items():
                    if key in ids_by_key:
                        raise UserError(
                            f"The eval source {source.name!r} is not held out: its task {ids_by_key[key]!r} is trained "
                            f"on, in {example.location}.\nRemove the row, or leave the task out with the source's "
                            f"`select.exclude`. {_HOW_TO_ALLOW}"
                        )

    def _find(self, source: Source, instance: TaskInstance) -> dict[Source, TaskId]:
        """Return each eval source that has this training task, with the task's id there."""
        if source not in self._train_keys:
            self._train_keys[source] = _TaskKeys(source)
        keys = [self._train_keys[source].main_key(instance), _content_key(instance.task)]
        found = {}
        for eval_source, ids_by_key in self._ids_by_key.items():
            for key in keys:
                if key in ids_by_key:
                    found[eval_source] = ids_by_key[key]
        return found

    def _judge_overlap(self, source: Source, eval_source: Source, shared: list[_SharedTask], compared: int) -> None:
        """Warn if the tasks that two sources share are a coincidence, and raise a `UserError` if there are too many.

        `compared` is the number of training tasks that were looked at.
        """
        eval_count = self._task_counts[eval_source]
        shared_eval_count = len({task.eval_id for task in shared})
        if _are_puzzles_of_different_seeds(source, eval_source):
            is_coincidence = len(shared) <= MAX_SHARED_FRACTION_OF_PUZZLES * compared
        else:
            is_coincidence = max(len(shared) / compared, shared_eval_count / eval_count) <= MAX_SHARED_FRACTION
        if not is_coincidence:
            raise UserError(
                f"The eval source {eval_source.name!r} is not held out: the training source {source.name!r} has "
                f"{shared_eval_count:,} of its {eval_count:,} tasks too. Its task {shared[0].eval_id!r} is the "
                f"training task {shared[0].train_id!r}.\n{_how_to_separate(source, eval_source)} {_HOW_TO_ALLOW}"
            )
        message = "Source %r has %d task(s) that the eval source %r has too. They are left out of training."
        logger.warning(message, source.name, len(shared), eval_source.name)


async def hold_out_eval_tasks(sources: list[Source]) -> HeldOutTasks:
    """Return the held-out tasks of the eval sources in this list, after checking the training sources against them.

    All the sources must have been started.
    """
    held_out = HeldOutTasks()
    for source in sources:
        if source.kind == "eval":
            await held_out.add_eval_source(source)
    for source in sources:
        if source.kind == "train":
            await held_out.check_train_source(source)
    return held_out


class _TaskKeys:
    """Computes the keys of one source's tasks, in the way that suits its environment."""

    def __init__(self, source: Source) -> None:
        self._env = source.config.env
        self._readers_by_columns: dict[tuple[str, ...], PromptReader] = {}

    def main_key(self, instance: TaskInstance) -> str:
        """Return the hash of the prompt for a built-in environment, and the hash of the whole task for any other."""
        task = instance.task
        if self._env.id == "reasoning-gym":
            return _prompt_key(task["question"])
        if self._env.id == "dataset":
            reader = self._reader_for(task)
            return _prompt_key(reader.prompt(task), reader.cell(task, "images"))
        if _content_key(task) is None:
            # A bare id or seed only points to a task, and means something else to another environment.
            return task_hash({"task": task, "environment": self._env.target})
        return instance.hash

    def _reader_for(self, row: Task) -> PromptReader:
        columns = tuple(row)
        if columns not in self._readers_by_columns:
            args = DatasetArgs.model_validate(self._env.args)
            self._readers_by_columns[columns] = PromptReader(args, list(columns))
        return self._readers_by_columns[columns]


def _content_key(task: Task) -> str | None:
    """Return the hash of a task without its labels, or None if that leaves nothing but a seed."""
    content = {field: value for field, value in task.items() if str(field).casefold() not in _LABEL_FIELDS}
    return task_hash(content) if content.keys() - {"seed"} else None


def _prompt_key(prompt: str | list[Message], images: object = None) -> str:
    """Return the hash of a prompt. White space and system messages are ignored, as they do not change the question."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    contents = [message["content"] for message in messages if message["role"] not in ("system", "developer")]
    texts = [" ".join(content.split()) if isinstance(content, str) else content for content in contents]
    return task_hash({"texts": texts or messages, "images": images})


def _answered_prompt_keys(messages: list[Message]) -> Iterator[str]:
    """Yield the key of each prompt that an assistant message of this conversation answers."""
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            yield _prompt_key(messages[:index])


def _are_puzzles(first: Source, second: Source) -> bool:
    return first.config.env.id == second.config.env.id == "reasoning-gym"


def _are_puzzles_of_different_seeds(first: Source, second: Source) -> bool:
    if not _are_puzzles(first, second):
        return False
    first_seed = first.config.env.args.get("seed") or 0
    second_seed = second.config.env.args.get("seed") or 0
    return first_seed != second_seed


def _how_to_separate(source: Source, eval_source: Source) -> str:
    """Return advice on how to give an eval source other tasks than those of a training source."""
    if _are_puzzles_of_different_seeds(source, eval_source):
        return "The generator has few different puzzles: give the eval source a smaller `size`, or widen `options`."
    if _are_puzzles(source, eval_source):
        return "Leave out the eval source's `seed`, or give it another one."
    return "Give the eval source tasks of its own, or divide the tasks with `select`, as in limit = 900 and skip = 900."
