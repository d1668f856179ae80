"""Builds the algorithm that an `algo` table of the config describes."""

from collections.abc import Mapping

from ramet.algorithms import config as configs
from ramet.algorithms.base import Algorithm
from ramet.algorithms.custom import CustomAlgorithm
from ramet.algorithms.distillation import OnPolicyDistillation, SelfDistillation, SFTDistillation
from ramet.algorithms.grpo import GRPO, RAE, Echo, HierarchicalGRPO, MaxRL
from ramet.chat.renderer import Renderer
from ramet.records import Scorer


def build_algorithm(
    config: configs.AlgorithmConfig, policy: Scorer, renderer: Renderer, teachers: Mapping[str, Scorer]
) -> Algorithm:
    """Return a new algorithm for this config.

    `policy` scores tokens with the weights that are being trained, and `renderer` is the policy's chat renderer.
    `teachers` holds the run's frozen teachers by name. Most algorithms need none of the three.
    """
    match config:
        case configs.GRPOConfig():
            return GRPO(config)
        case configs.MaxRLConfig():
            return MaxRL()
        case configs.RAEConfig():
            return RAE(config)
        case configs.HierarchicalGRPOConfig():
            return HierarchicalGRPO(config)
        case configs.EchoConfig():
            return Echo(config, renderer)
        case configs.OPDConfig():
            return OnPolicyDistillation(teachers[config.teacher.name])
        case configs.OPSDConfig():
            return SelfDistillation(config, policy, renderer)
        case configs.SFTDistillationConfig():
            return SFTDistillation()
        case configs.CustomAlgorithmConfig():
            return CustomAlgorithm(config)
