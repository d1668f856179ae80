"""The kinds of run that the fault trial disturbs, and what each must have done when it has ended."""

from collections import Counter
from dataclasses import dataclass, field

from tests.runs import fake_data, lines, rl_config, sft_config, source, steps

GROUP_SIZE = 4
SAVE_INTERVAL = 3
EVAL_INTERVAL = 7


@dataclass(frozen=True)
class Scenario:
    """One kind of run, such as SFT on two ranks."""

    name: str
    command: str
    share: int
    """The percentage of the trial's faults that this scenario gets."""
    exact: bool
    """Whether the final weights must equal those of a run that nobody disturbs."""
    settings: dict = field(default_factory=dict)
    """Top-level keys of the config."""

    @property
    def roles(self):
        """The parts of the run that a fault can strike."""
        deployment = self.settings.get("deployment", {})
        has = {
            "launcher": True,
            "worker": self.command == "rl",
            "rank": bool(deployment),
            "engine": "num_infer_devices" in deployment,
            "embedded sampler": self.command == "rl" and not deployment,
        }
        return {role for role, present in has.items() if present}

    @property
    def shortest_timeout(self):
        """The seconds of a timeout that a real suspension can outlast, and in which ranks and engines still start."""
        return 60 if "rank" in self.roles else 5

    def length_for(self, fault_count):
        """Return an even number of steps that usually leaves room for that many faults."""
        steps_per_fault = 4 if "embedded sampler" in self.roles else 6
        return steps_per_fault * fault_count + 4 * SAVE_INTERVAL

    def config(self, model, folder, name, length, timeout=None):
        """Return the config of two epochs, which take `length` steps together. `timeout` sets all its timeouts."""
        settings = {"epochs": 2, "max_steps": None, "ckpt": {"interval": SAVE_INTERVAL, "keep_last": 2}} | self.settings
        if timeout:
            settings["watchdog"] = dict.fromkeys(["warn_after", "fail_after", "rank_silence"], timeout)
        if self.command == "sft":
            data = fake_data(size=2 * length, batch_size=4, seq_len=40)
            return sft_config(model, folder, name, data=data, optim={"lr": 1e-3}, **settings)

        if "engine" in self.roles:
            settings["inference"] = {"health_interval": 1}
            if timeout:
                settings["inference"] |= dict.fromkeys(["request_timeout", "ready_timeout"], timeout)
        episode_timeouts = dict.fromkeys(["rollout", "idle"], timeout) if timeout else None
        tasks = source("with_a_daemon", timeout=episode_timeouts, count=length, jitter=0.02, turns=2)
        tasks["select"] = {"shuffle": True}
        held_out = {
            "interval": EVAL_INTERVAL,
            "source": [source("letters", workers=0, timeout=episode_timeouts, count=2)],
            "sampling": {"max_completion_tokens": 3},
        }
        orchestrator = {"max_off_policy_steps": 0 if self.exact else 2, "eval": held_out}
        return rl_config(model, folder, [tasks], name, orchestrator, trainer={"optim": {"lr": 1e-3}}, **settings)

    def check_history(self, run, length):
        """Check that each step and each evaluation appears once, and each task was trained once per epoch."""
        numbers = list(range(1, length + 1))
        assert [line["step"] for line in steps(run)] == numbers, "A step is missing, or appears twice."
        if self.command == "sft":
            epochs = [line["data/epoch"] for line in steps(run)]
            assert epochs == [2 * step / length for step in numbers], "Rows were skipped, or trained twice."
            return
        evaluated = [line["step"] for line in lines(run, "metrics") if "time/eval" in line]
        assert evaluated == [*range(0, length, EVAL_INTERVAL), length], f"The evaluations are at {evaluated}."
        uses = Counter((episode["epoch"], episode["task_id"]) for episode in lines(run, "episodes", kind="train"))
        once = {(epoch, task): GROUP_SIZE for epoch in range(2) for task in range(length)}
        assert uses == once, "A task was skipped, or trained twice."
        outcomes = Counter(episode["outcome"] for episode in lines(run, "episodes"))
        assert set(outcomes) == {"ok"}, f"Episodes were lost: {dict(outcomes)}."


_CLUSTER = {"deployment": {"num_train_devices": 2, "num_infer_devices": 1}, "weight_broadcast": {"type": "collective"}}

# Each start of a rank or an engine imports torch, so the scenarios that have them get few faults, and begin first.
SCENARIOS = {
    scenario.name: scenario
    for scenario in [
        Scenario("rl-cluster", "rl", 5, exact=False, settings=_CLUSTER),
        Scenario("rl-engine", "rl", 6, exact=False, settings={"deployment": {"num_infer_devices": 1}}),
        Scenario("sft-ranks", "sft", 4, exact=True, settings={"deployment": {"num_train_devices": 2}}),
        Scenario("rl-deterministic", "rl", 37, exact=True, settings={"deterministic": True}),
        Scenario("rl-off-policy", "rl", 20, exact=False),
        Scenario("sft", "sft", 28, exact=True),
    ]
}
