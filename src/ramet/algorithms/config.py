from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from ramet.options import ImportPath, Location, Options
from ramet.web.config import EndpointConfig, Url

Role = Literal["system", "user", "tool"]


class TeacherConfig(EndpointConfig):
    name: Location = Field(min_length=1)
    """A hub id, a folder or a checkpoint, with the policy's vocabulary; or with `base_url`, its name there."""
    base_url: Url | None = None
    """A vLLM or `ramet serve` server. Unset, the teacher is loaded beside the policy."""


class LengthPenaltyConfig(Options):
    """Each count is taken over the group's largest, and the sum is scaled by the size of the mean reward."""

    num_output_tokens_weight: NonNegativeFloat = 0.25
    """Of the sampled tokens."""
    num_input_tokens_weight: NonNegativeFloat = 0.1
    """Of the tokens that prompts add, such as tools' results."""
    num_turns_weight: NonNegativeFloat = 0.1
    """Of the replies."""


class _AlgorithmConfig(Options):
    compares_siblings: ClassVar[bool] = False


class GroupBaselineConfig(_AlgorithmConfig):
    compares_siblings = True
    length_penalty: LengthPenaltyConfig | None = None
    """Take more off the rewards of longer episodes."""
    length_weighted_baseline: bool = False
    """Weigh each reward in the baseline by its episode's sampled tokens."""
    loss_aggregation: Literal["token", "prompt"] = "token"
    """`token`: the mean over all tokens. `prompt`: the mean over groups of each group's token mean."""
    scale: Literal["none", "std"] = "none"
    """`std` divides by the group's standard deviation."""


class GRPOConfig(GroupBaselineConfig):
    type: Literal["grpo"] = "grpo"
    """The reward minus the group's mean."""


class EchoRoleConfig(Options):
    alpha: PositiveFloat = 0.1
    """The weight of this role's tokens in the cross-entropy."""


def _tool_results_only() -> dict[Role, EchoRoleConfig]:
    return {"tool": EchoRoleConfig()}


class EchoConfig(GroupBaselineConfig):
    type: Literal["echo"] = "echo"
    """GRPO, plus cross-entropy on the environment's messages."""
    roles: dict[Role, EchoRoleConfig] = Field(default_factory=_tool_results_only, min_length=1)
    """Whose messages the policy learns to predict."""


class RAEConfig(_AlgorithmConfig):
    type: Literal["rae"] = "rae"
    """The reward minus a moving average, kept for each source and seat."""
    decay: float = Field(0.95, ge=0, lt=1)
    """Of the moving average of rewards, at each episode."""


class HierarchicalGRPOConfig(_AlgorithmConfig):
    compares_siblings = True
    type: Literal["hierarchical_grpo"] = "hierarchical_grpo"
    """GRPO with a mean for each seat."""
    episode_agents: list[str] = Field(default_factory=list)
    """Seats that are compared with each other within an episode. Any other is compared with itself across the group."""


class MaxRLConfig(_AlgorithmConfig):
    compares_siblings = True
    type: Literal["max_rl"] = "max_rl"
    """The reward minus the group's mean, over that mean."""


class OPDConfig(_AlgorithmConfig):
    type: Literal["opd"] = "opd"
    """The policy samples, and learns from how a teacher scores its tokens."""
    teacher: TeacherConfig
    """The frozen model that scores."""


class OPSDConfig(_AlgorithmConfig):
    type: Literal["opsd"] = "opsd"
    """As `opd`, with the policy as its own teacher, shown a demonstration."""
    demo_key: str = "demonstration"
    """The task's field that holds the demonstration."""
    template: str = "Here is an example of a good answer to the user's request:\n{demonstration}"
    """Goes before the teacher's system prompt."""

    @field_validator("template")
    @classmethod
    def _has_a_place_for_it(cls, template: str) -> str:
        if "{demonstration}" not in template:
            raise ValueError("The template must contain {demonstration}.")
        return template


class SFTDistillationConfig(_AlgorithmConfig):
    type: Literal["sft"] = "sft"
    """A teacher samples, and the policy is trained on its tokens."""
    teacher: TeacherConfig
    """The frozen model that samples."""


class CustomAlgorithmConfig(_AlgorithmConfig):
    type: Literal["custom"] = "custom"
    """Your own function."""
    import_path: ImportPath
    """A function of a group's episodes that returns an advantage per episode, reply or token."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to that function."""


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
