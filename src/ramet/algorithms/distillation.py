"""Distillation: algorithms that learn from a teacher's tokens or probabilities instead of from rewards.

The episodes' rewards are still logged, but they do not affect the samples.
"""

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

MAX_TEACHER_PROMPT_TOKENS = 2**20
"""A prompt with a demonstration may be longer than `seq_len`. This limit only stops one of absurd length."""


class OnPolicyDistillation(Algorithm):
    """The `opd` algorithm, in which the policy samples and a teacher scores the same tokens.

    The teacher uses the temperature and the sampling mask (the top-p or top-k set) that the policy sampled with, so a
    teacher that equals the policy gives no signal.
    """

    def __init__(self, teacher: Scorer) -> None:
        super().__init__()
        self._teacher = teacher

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        turns = []
        teacher_samples = []
        for group in groups:
            for turn in trained_turns(group.scored):
                turns.append(turn)
                teacher_sample = turn_sample(self._turn_for_teacher(group, turn))
                # The policy's recorded choices of experts do not apply to another model or another prompt.
                teacher_samples.append(replace(teacher_sample, routes=None))
        teacher_logprobs = await self._teacher.score(teacher_samples)
        return [
            turn_sample(turn, ref_logprob=logprobs, ref_kl_weight=1)
            for turn, logprobs in zip(turns, teacher_logprobs, strict=True)
        ]

    def _turn_for_teacher(self, group: Group, turn: Turn) -> Turn:
        """Return the turn as the teacher is to see it. A subclass may give the teacher another prompt."""
        return turn


class SelfDistillation(OnPolicyDistillation):
    """The `opsd` algorithm, whose teacher is the current policy with the task's demonstration in its system prompt."""

    def __init__(self, config: OPSDConfig, policy: Scorer, renderer: Renderer) -> None:
        super().__init__(policy)
        self._config = config
        self._renderer = renderer

    def _turn_for_teacher(self, group: Group, turn: Turn) -> Turn:
        key = self._config.demo_key
        task_name = f"Task {group.task_id} of source {group.source!r}"
        demonstration = group.task.get(key)
        if not isinstance(demonstration, str):
            raise UserError(
                f"{task_name} has no text under {key!r}, where opsd looks for the demonstration. "
                "Set algo.demo_key to the name of the field that holds it."
            )

        instruction = self._config.template.replace("{demonstration}", demonstration)
        messages = _prepend_to_system_prompt(instruction, turn.messages)
        options = PromptOptions(turn.template_args)
        prompt, images = self._renderer.prompt(messages, turn.tools or None, MAX_TEACHER_PROMPT_TOKENS, options=options)
        if prompt is None:
            raise UserError(f"{task_name} has a demonstration that is far too long. Shorten it, or leave the task out.")
        return replace(turn, request=replace(turn.request, prompt_ids=prompt, images=images))


class SFTDistillation(Algorithm):
    """The `sft` algorithm, in which a teacher samples the episodes and the policy learns them with cross-entropy."""

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            for turn in trained_turns(group.successful):
                # As in SFT, the loss is over the whole vocabulary at temperature 1, however the teacher sampled. The
                # recorded log-probabilities are the teacher's, so NaN keeps them from being compared with the policy's.
                sample = turn_sample(turn, ce_weight=1, temperature=1, logprob=np.nan)
                samples.append(replace(sample, sampling_mask=None))
        return samples


def _prepend_to_system_prompt(text: str, messages: Sequence[Message]) -> list[Message]:
    """Put text at the start of the system message, or add one. Many chat templates accept only one system message."""
    first, *rest = messages
    if first["role"] == "system" and isinstance(first.get("content"), str):
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
