"""A verifiers Env in which two agents play the same task."""

import verifiers.v1 as vf

__all__ = ["DuelEnv"]


class DuelConfig(vf.EnvConfig):
    left: vf.AgentConfig = vf.AgentConfig()
    right: vf.AgentConfig = vf.AgentConfig()
    train_right: bool = True


class DuelEnv(vf.Env[DuelConfig]):
    async def setup(self, agents):
        agents.right.trainable = self.config.train_right

    async def run(self, task, agents):
        await agents.left.run(task)
        await agents.right.run(task)

    async def finalize(self, task, episode):
        episode.by_agent["left"][0].record_reward("first", 5.0)
