"""Learning from a teacher's tokens or probabilities. Rewards are logged, and play no part."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ramet.algorithms.base import Algorithm, trained_turns, turn_sample
from ramet.algorithms.config import OPSDConfig
from ramet.chat.prompts import PromptOptions
from ramet.chat.renderer import Renderer
from ramet.errors import UserError
from ramet.records import Group, Sample, Scorer, Turn
from ramet.rollouts import Message

MAX_TEACHER_PROMPT = 2**20


class OnPolicyDistillation(Algorithm):
    """The policy samples, and a teacher scores the same tokens, at the same temperature and over the same set."""

    def __init__(self, teacher: Scorer) -> None:
        super().__init__()
        self._teacher = teacher

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        turns = [(group, turn) for group in groups for turn in trained_turns(group.scored)]
        asked = [replace(turn_sample(self._as_the_teacher_sees(*pair)), routes=None) for pair in turns]
        scores = await self._teacher.score(asked)
        return [
            turn_sample(turn, ref_logprob=logprobs, ref_kl_weight=1)
            for (_, turn), logprobs in zip(turns, scores, strict=True)
        ]

    def _as_the_teacher_sees(self, group: Group, turn: Turn) -> Turn:
        return turn


class SelfDistillation(OnPolicyDistillation):
    """The teacher is the live policy, which has been shown the task's demonstration."""

    def __init__(self, config: OPSDConfig, policy: Scorer, renderer: Renderer) -> None:
        super().__init__(policy)
        self._config, self._renderer = config, renderer

    def _as_the_teacher_sees(self, group: Group, turn: Turn) -> Turn:
        key, task = self._config.demo_key, f"Task {group.task_id} of source {group.source!r}"
        if not isinstance(demonstration := group.task.get(key), str):
            raise UserError(f"{task} has no text under {key!r}, which opsd needs. Set algo.demo_key to its name.")
        messages = _with_system_prefix(self._config.template.replace("{demonstration}", demonstration), turn.messages)
        options = PromptOptions(turn.template_args)
        prompt, images = self._renderer.prompt(messages, turn.tools or None, MAX_TEACHER_PROMPT, options=options)
        if prompt is None:
            raise UserError(f"{task} has a demonstration that is far too long.")
        return replace(turn, request=replace(turn.request, prompt_ids=prompt, images=images))


class Imitation(Algorithm):
    """A teacher has sampled, and its tokens are trained as in SFT."""

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        turns = [turn for group in groups for turn in trained_turns(group.successful)]
        return [
            replace(turn_sample(turn, ce_weight=1, temperature=1, logprob=np.nan), sampling_mask=None) for turn in turns
        ]


def _with_system_prefix(text: str, messages: Sequence[Message]) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system" and isinstance(first.get("content"), str):  # many templates take only one
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
