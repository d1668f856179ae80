"""The `algo` table of a config. Its `type` chooses the algorithm, and each algorithm has a class of options here."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from ramet.options import ImportPath, Location, Options
from ramet.web.config import EndpointConfig, Url

Role = Literal["system", "user", "tool"]


class TeacherConfig(EndpointConfig):
    """A frozen model that the policy is distilled from. It is loaded beside the policy, or reached on a server."""

    name: Location = Field(min_length=1)
    """A hub id, folder or checkpoint with the policy's vocabulary. With `base_url`, the model's name on the server."""
    base_url: Url | None = None
    """The URL of a vLLM or `ramet serve` server. If unset, the teacher is loaded beside the policy."""


class LengthPenaltyConfig(Options):
    """A penalty that is subtracted from the rewards of long episodes.

    Each of three counts is divided by the largest in the group. Their weighted sum is then multiplied by the absolute
    value of the group's mean reward.
    """

    num_output_tokens_weight: NonNegativeFloat = 0.25
    """The penalty's weight on the number of sampled tokens."""
    num_input_tokens_weight: NonNegativeFloat = 0.1
    """The penalty's weight on the number of tokens that prompts add, such as the results of tools."""
    num_turns_weight: NonNegativeFloat = 0.1
    """The penalty's weight on the number of replies."""


class _AlgorithmConfig(Options):
    """The base of every algorithm's options."""

    compares_siblings: ClassVar[bool] = False
    """Whether the algorithm compares the episodes of a group with each other, and so needs at least two."""


class GroupBaselineConfig(_AlgorithmConfig):
    """The options that `grpo` and `echo` share."""

    compares_siblings = True
    length_penalty: LengthPenaltyConfig | None = None
    """Subtract a penalty from each reward that grows with the episode's length."""
    length_weighted_baseline: bool = False
    """Weigh each reward in the baseline by the number of tokens that its episode sampled."""
    loss_aggregation: Literal["token", "prompt"] = "token"
    """`token` averages the loss over all tokens. `prompt` averages it within each group, and then over the groups."""
    scale: Literal["none", "std"] = "none"
    """`std` divides the advantages by the standard deviation of the group's rewards."""


class GRPOConfig(GroupBaselineConfig):
    """The options of GRPO, the default algorithm."""

    type: Literal["grpo"] = "grpo"
    """The advantage is the reward minus the group's mean reward."""


class EchoRoleConfig(Options):
    """How strongly `echo` trains on the messages of one role."""

    alpha: PositiveFloat = 0.1
    """The weight of this role's tokens in the cross-entropy loss."""


def _tool_results_only() -> dict[Role, EchoRoleConfig]:
    return {"tool": EchoRoleConfig()}


class EchoConfig(GroupBaselineConfig):
    """The options of `echo`, which also teaches the policy to predict what the environment answers."""

    type: Literal["echo"] = "echo"
    """This is GRPO, plus a cross-entropy loss on the environment's messages."""
    roles: dict[Role, EchoRoleConfig] = Field(default_factory=_tool_results_only, min_length=1)
    """The roles whose messages the policy learns to predict."""


class RAEConfig(_AlgorithmConfig):
    """The options of role-conditioned advantage estimation, for multi-agent episodes."""

    type: Literal["rae"] = "rae"
    """The advantage is the reward minus a moving average of rewards, which is kept for each source and seat."""
    decay: float = Field(0.95, ge=0, lt=1)
    """The share of the moving average that is kept each time an episode's reward is added to it."""


class HierarchicalGRPOConfig(_AlgorithmConfig):
    """The options of hierarchical GRPO, for multi-agent episodes."""

    compares_siblings = True
    type: Literal["hierarchical_grpo"] = "hierarchical_grpo"
    """This is GRPO with a separate mean for each seat."""
    episode_agents: list[str] = Field(default_factory=list)
    """These seats are compared with each other within an episode. Every other seat has its own mean over the group."""


class MaxRLConfig(_AlgorithmConfig):
    """The options of MaxRL, which gives more weight to tasks that are rarely solved."""

    compares_siblings = True
    type: Literal["max_rl"] = "max_rl"
    """The advantage is the reward minus the group's mean, divided by that mean."""


class OPDConfig(_AlgorithmConfig):
    """The options of on-policy distillation."""

    type: Literal["opd"] = "opd"
    """The policy samples, and learns from how a teacher scores its tokens."""
    teacher: TeacherConfig
    """The frozen model that scores the policy's tokens."""


class OPSDConfig(_AlgorithmConfig):
    """The options of on-policy self-distillation."""

    type: Literal["opsd"] = "opsd"
    """This is `opd` with the policy as its own teacher. As the teacher, it is shown a demonstration."""
    demo_key: str = "demonstration"
    """The task's field that holds the demonstration."""
    template: str = "Here is an example of a good answer to the user's request:\n{demonstration}"
    """The text that is put before the teacher's system prompt. It must contain `{demonstration}`."""

    @field_validator("template")
    @classmethod
    def _require_placeholder(cls, template: str) -> str:
        if "{demonstration}" not in template:
            raise ValueError("The template must contain {demonstration}.")
        return template


class SFTDistillationConfig(_AlgorithmConfig):
    """The options of distillation by SFT on a teacher's episodes."""

    type: Literal["sft"] = "sft"
    """A teacher samples, and the policy is trained on its tokens."""
    teacher: TeacherConfig
    """The frozen model that samples the episodes."""


class CustomAlgorithmConfig(_AlgorithmConfig):
    """The options of an algorithm that the user supplies as a function."""

    type: Literal["custom"] = "custom"
    """Your own function computes the advantages."""
    import_path: ImportPath
    """The function, as `file.py:name`. It maps a group's episodes to advantages by episode, reply or token."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments that are passed to the function."""


AlgorithmConfig = Annotated[
    GRPOConfig
    | MaxRLConfig
    | RAEConfig
    | HierarchicalGRPOConfig
    | EchoConfig
    | OPDConfig
    | OPSDConfig
    | SFTDistillationConfig
    | CustomAlgorithmConfig,
    Field(discriminator="type"),
]
