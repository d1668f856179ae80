"""Keeps the tasks of eval sources out of training.

Before the first step, training tasks are compared with the eval sources' tasks, and an overlap is refused. A few
coincidences are not an overlap. Those tasks, and any that the first comparison did not reach, are passed over when
training draws them.
"""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import aclosing
from itertools import product

from ramet.data.sft_dataset import SFTDataset
from ramet.env.builtin.config import BUILTINS, DatasetArgs
from ramet.env.builtin.prompts import PromptReader
from ramet.env.tasks import task_hash
from ramet.errors import UserError
from ramet.orchestrate.source import Source, TaskInstance
from ramet.rollouts import Message, Task
from ramet.system import clock

logger = logging.getLogger(__name__)

NATURAL_SHARE = 0.01
"""Up to this share of both sources' tasks may coincide, as a benchmark's often do with those of a large corpus."""
GENERATED_SHARE = 0.75
"""Up to this share of the training tasks may coincide with puzzles that were generated from another seed."""
SCAN_SECONDS = 10
SCAN_OF_AN_ITERATOR = 10_000
"""A training source is compared only this far before the first step. It may be endless, or slow to generate."""

_ON_PURPOSE = "To evaluate on training tasks on purpose, set allow_overlap = true on the eval source."
_LABELS = frozenset({"id", "idx", "index", "uid", "uuid", "task_id", "split"})


class HeldOutTasks:
    """The tasks of the eval sources that do not allow an overlap."""

    def __init__(self) -> None:
        self._keys: dict[Source, dict[str, str | int]] = {}  # by eval source, the id of the task that has each key
        self._sizes: Counter[Source] = Counter()
        self._identities: dict[Source, _Identity] = {}

    async def read(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if getattr(source.config, "allow_overlap", True):
                continue
            identity = _Identity(source)
            keys: dict[str, str | int] = {}
            contents: dict[str, str | int] = {}
            async for instance in source.survey():
                self._sizes[source] += 1
                keys |= dict.fromkeys(identity.keys(instance), instance.id)
                if content := identity.content(instance.task):
                    contents[content] = instance.id
            # Where most tasks differ only in their ids, the id is what tells the environment which task to play.
            self._keys[source] = keys | contents if 2 * len(contents) > self._sizes[source] else keys

    def holds(self, source: Source, instance: TaskInstance) -> bool:
        """Tell whether a task of a training source is also held out."""
        return bool(self._keys and self._matches(source, instance))

    @property
    def has_prompts(self) -> bool:
        """Whether the prompts of any tasks are known, as those of a built-in environment are."""
        return any(source.config.env.id in BUILTINS for source in self._keys)

    def check_examples(self, examples: SFTDataset) -> None:
        """Refuse the rows of an SFT run that answer the prompt of a held-out task."""
        if not self.has_prompts:
            return
        for number in range(examples.row_count):
            try:
                example = examples.row(number)
            except UserError:  # The check of the rows reports it, or drops it.
                continue
            messages = example.messages if example.messages and example.trained else []
            prompts = [messages[:end] for end, message in enumerate(messages) if message["role"] == "assistant"]
            for key, (source, keys) in product(map(_prompt_key, prompts), self._keys.items()):
                if key in keys:
                    raise UserError(
                        f"The eval source {source.name!r} is not held out: its task {keys[key]!r} is trained on, in "
                        f"{example.location}.\nRemove the row, or leave the task out with the source's "
                        f"`select.exclude`. {_ON_PURPOSE}"
                    )

    async def check(self, source: Source) -> None:
        """Refuse a training source that overlaps with an eval source."""
        if not self._keys:
            return
        shared: dict[Source, list[tuple[str | int, str | int]]] = {}
        compared = 0
        deadline = clock.now() + SCAN_SECONDS
        async with aclosing(source.survey()) as draws:
            async for instance in draws:
                compared += 1
                for held_out, eval_id in self._matches(source, instance).items():
                    shared.setdefault(held_out, []).append((instance.id, eval_id))
                if clock.now() > deadline or (source.size is None and compared == SCAN_OF_AN_ITERATOR):
                    break
        for held_out, pairs in shared.items():
            count = len({eval_id for _, eval_id in pairs})
            if _are_generated_apart(source, held_out):
                is_coincidence = len(pairs) <= GENERATED_SHARE * compared
            else:
                is_coincidence = max(len(pairs) / compared, count / self._sizes[held_out]) <= NATURAL_SHARE
            if not is_coincidence:
                raise UserError(_refusal(source, held_out, pairs[0], f"{count:,} of its {self._sizes[held_out]:,}"))
            message = "Source %r has %d task(s) that the eval source %r has too. They are left out of training."
            logger.warning(message, source.name, len(pairs), held_out.name)

    def _matches(self, source: Source, instance: TaskInstance) -> dict[Source, str | int]:
        """Return each eval source that has this task, with the task's id there."""
        if source not in self._identities:
            self._identities[source] = _Identity(source)
        identity = self._identities[source]
        own = [*identity.keys(instance), identity.content(instance.task)]
        return {held_out: keys[key] for held_out, keys in self._keys.items() for key in own if key in keys}


async def hold_out_eval_tasks(sources: list[Source]) -> HeldOutTasks:
    """Compare the training sources among these with the eval sources. All must have been started."""
    held_out = HeldOutTasks()
    await held_out.read(source for source in sources if source.kind == "eval")
    for source in sources:
        if source.kind == "train":
            await held_out.check(source)
    return held_out


class _Identity:
    """Tells what makes a task of one source the same as another, whatever its id."""

    def __init__(self, source: Source) -> None:
        self._env = source.config.env
        self._readers: dict[tuple[str, ...], PromptReader] = {}

    def keys(self, instance: TaskInstance) -> list[str]:
        """Return the hash of a built-in environment's prompt, and otherwise that of the whole task."""
        task = instance.task
        if self._env.id == "reasoning-gym":
            return [_prompt_key(task["question"])]
        if self._env.id == "dataset":
            reader = self._reader(task)
            return [_prompt_key(reader.prompt(task), reader.cell(task, "images"))]
        if self.content(task) is None:  # it only points to a task, and means something else to another environment
            return [task_hash({"task": task, "environment": self._env.target})]
        return [instance.hash]

    def content(self, task: Task) -> str | None:
        """Return the hash of a task without its labels. None if it has nothing else but a seed."""
        content = {key: value for key, value in task.items() if str(key).casefold() not in _LABELS}
        return task_hash(content) if content.keys() - {"seed"} else None

    def _reader(self, row: Task) -> PromptReader:
        if tuple(row) not in self._readers:
            self._readers[tuple(row)] = PromptReader(DatasetArgs.model_validate(self._env.args), list(row))
        return self._readers[tuple(row)]


def _prompt_key(prompt: str | list[Message], images: object = None) -> str:
    """Hash a prompt apart from its white space. A system prompt does not make a question another one."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    contents = [message["content"] for message in messages if message["role"] not in ("system", "developer")]
    texts = [" ".join(content.split()) if isinstance(content, str) else content for content in contents]
    return task_hash({"texts": texts or messages, "images": images})


def _are_generated_apart(first: Source, second: Source) -> bool:
    one, other = first.config.env, second.config.env
    return one.id == other.id == "reasoning-gym" and (one.args.get("seed") or 0) != (other.args.get("seed") or 0)


def _refusal(source: Source, held_out: Source, example: tuple[str | int, str | int], how_many: str) -> str:
    if _are_generated_apart(source, held_out):
        advice = "The generator has few different puzzles: give the eval source a smaller `size`, or widen `options`."
    elif source.config.env.id == held_out.config.env.id == "reasoning-gym":
        advice = "Leave out the eval source's `seed`, or give it another one."
    else:
        advice = "Give it tasks of its own, or divide them with `select`, as in limit = 900 and skip = 900."
    return (
        f"The eval source {held_out.name!r} is not held out: the training source {source.name!r} has {how_many} tasks "
        f"too. Its task {example[1]!r} is the training task {example[0]!r}.\n{advice} "
        f"{_ON_PURPOSE}"
    )
