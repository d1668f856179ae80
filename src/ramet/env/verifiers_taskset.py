"""A verifiers taskset as an `Environment`. verifiers plays the episode, and the gateway records its model calls.

verifiers' config for a source, without the defaults that would leave the machine.
"""

import copy
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.errors import UserError
from ramet.rollouts import Result, Task
from ramet.system import code_versions
from ramet.web.config import OPENAI_KEY_VARIABLE, is_openai

try:
    import verifiers.v1 as vf
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
    from verifiers.v1.runtimes import runtime_is_local
except ImportError as error:
    raise UserError(f"env.taskset needs verifiers 0.4 ({error}). Run: pip install 'ramet[verifiers]'") from None


def environment(table: dict[str, Any]) -> Environment:
    package = table["taskset"]["id"].rpartition("/")[2].partition("@")[0]  # An id may be `owner/name@version`.
    code_versions.start_tracking(package.replace("-", "_").lower())
    config = resolve_config(table)
    env = _seated(vf.environment_class(config.taskset.id, config.id))(config)
    tasks = partial(map, _as_dict, env.taskset)
    return Environment(list(tasks()) if env.taskset.bounded else tasks, partial(_rollout, env), setup=env.serving)


def _as_dict(task: vf.Task[Any, Any, Any]) -> Task:
    return {key: value for key, value in task.data.model_dump(mode="json").items() if key != "id" or value is not None}


@dataclass
class _Seating:
    """Who speaks for each of verifiers' agents, in one episode."""

    policy: Policy
    roles: dict[str, vf.AgentConfig]
    keys: ExitStack
    trained: set[str] = field(default_factory=set)

    def seat(self, role: str, agent: vf.Agent) -> None:
        # A shared server would keep a client for every key that it has seen, and each episode has a new key.
        agent.interception = None
        config = self.roles[role]
        if config.client is not None:  # an endpoint of its own, which we neither record nor train
            return
        if config.model is None:
            if not agent.trainable:
                raise UserError(f"The agent {role!r} is not to be trained. Set its `model` to one of `[models]`.")
            self.trained.add(role)
        speaker = self.policy if len(self.roles) == 1 and role in self.trained else self.policy.seat(role, config.model)
        agent.ctx = replace(agent.ctx, client=self.keys.enter_context(_client(speaker)))


_seating: ContextVar[_Seating] = ContextVar("seating")


def _seated(base: Any) -> Any:
    """`Env.setup` is the one hook that sees an episode's agents before they run."""

    async def setup(self: vf.Env[Any], agents: vf.Agents[Any]) -> None:
        await base.setup(self, agents)
        seating = _seating.get()
        for role in seating.roles:
            seating.seat(role, getattr(agents, role))

    return type(base.__name__, (base,), {"setup": setup})


@contextmanager
def _client(policy: Policy) -> Iterator[vf.EvalClientConfig]:
    # verifiers takes a key only from the environment, and hides names with API_KEY in them from its subprocesses.
    variable = f"RAMET_API_KEY_{uuid.uuid4().hex}"
    os.environ[variable] = policy.api_key
    os.unsetenv(variable)  # It stays in `os.environ`, but a process that a reward starts does not inherit it.
    try:
        yield vf.EvalClientConfig(base_url=policy.base_url, api_key_var=variable)
    finally:
        del os.environ[variable]


async def _rollout(env: vf.Env[Any], task: Task, policy: Policy) -> Result:
    task_type = env.taskset.task_type()
    rebuilt = task_type(task_type.data_type().model_validate(task), env.config.taskset.task)
    with ExitStack() as keys:
        seating = _Seating(policy, agent_config_fields(env.config), keys)
        _seating.set(seating)
        episode = await env.run_episode(rebuilt, vf.ModelContext("policy", keys.enter_context(_client(policy))))
    traces = [trace for trace in episode.traces if trace.agent.name in seating.trained]
    if not env.complete(episode) or not all(trace.ok for trace in traces):
        raise _failure(episode)
    _check_scored(traces)
    return _result(traces, by_seat=len(seating.roles) > 1)


def _failure(episode: vf.Episode[Any, Any, Any]) -> UserError:
    errors = [error for trace in episode.traces if not trace.ok for error in trace.errors] + episode.errors
    if not errors:
        return UserError("verifiers calls the episode incomplete, and gives no reason.")
    first = errors[0]
    # Failures are counted by the name of their class, which verifiers has kept only as text.
    return type(first.type, (UserError,), {})(f"{first.type}: {first.message}\n{first.traceback or ''}".rstrip())


def _check_scored(traces: list[vf.Trace[Any, Any, Any]]) -> None:
    """verifiers would call a missing reward 0."""
    if not traces:
        raise UserError("No agent played with the policy. Leave `model` and `client` unset for the one that should.")
    role, runs = Counter(trace.agent.name for trace in traces).most_common(1)[0]
    if runs > 1:
        raise UserError(f"The agent {role!r} ran {runs} times in one episode, and a seat has only one reward.")
    if not any(trace.rewards for trace in traces):
        raise UserError("The episode has no reward. Give the task a `@vf.reward` method.")
    if skipped := [name for trace in traces for name, reward in trace.rewards.items() if reward is None]:
        raise UserError(f"verifiers did not compute the reward {skipped[0]!r}.")


def _result(traces: list[vf.Trace[Any, Any, Any]], by_seat: bool) -> Result:
    parts: dict[str, float] = {}
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}
    for trace in traces:
        prefix = f"{trace.agent.name}/" if by_seat else ""
        parts |= {prefix + name: reward.value for name, reward in trace.rewards.items() if reward is not None}
        metrics |= {prefix + name: value for name, value in trace.metrics.items() if value is not None}
        info |= {prefix + name: value for name, value in {"stop_condition": trace.stop_condition, **trace.info}.items()}
    rewards = {trace.agent.name: trace.reward for trace in traces}
    return Result(rewards if by_seat else traces[0].reward, parts, metrics, info)


_PRIME_KEY_VARIABLE = "PRIME_API_KEY"
_NO_KEY_VARIABLE = "RAMET_NO_API_KEY"
"""verifiers needs the name of a variable, and sends a placeholder when that is not set."""


def resolve_config(table: dict[str, Any]) -> vf.EnvConfig:
    """`table` is verifiers' `[env]`."""
    try:
        config = vf.resolve_env_config(copy.deepcopy(table))
    except ValidationError as error:
        problems = [f"  {_key(*problem['loc'])}: {problem['msg']}" for problem in error.errors()]
        raise UserError("\n".join(["verifiers refuses its keys:", *problems])) from None
    except ModuleNotFoundError as error:
        raise UserError(f"verifiers: {error} The import said: {error.__cause__ or error}") from None
    if "interception" in table:
        raise UserError("env.args.interception has no effect: each run of an agent has a server of its own.")
    _refuse_retries(config.retries)
    _refuse_unasked_hosted_endpoints(config, table)
    _keep_keys_to_their_hosts(config, table)
    for role, agent in agent_config_fields(config).items():
        _refuse_retries(agent.retries, role)
        if not runtime_is_local(agent.runtime) and "type" not in (table.get(role) or {}).get("runtime", {}):
            _refuse_code_on_this_machine(config.agent_harnesses()[role], role)
            setattr(config, role, agent.model_copy(update={"runtime": vf.SubprocessConfig()}))
    return config


def _refuse_code_on_this_machine(harness: vf.HarnessConfig, role: str) -> None:
    """Whoever relies on verifiers' default expects a sandbox, which ours is not."""
    if vf.load_harness(harness).EXECUTES_CODE:
        raise UserError(
            f"The harness {harness.id!r} runs the model's commands, so say where: set {_key(role, 'runtime.type')} to"
            ' "docker" or another sandbox, or to "subprocess" to run them on this machine as you.'
            f' For a chat without a shell, set {_key(role, "harness.id")} = "null".'
        )


def _refuse_retries(retries: vf.RetryConfig, *owner: str) -> None:
    if retries.max_retries or any(rule.max_retries for rule in retries.rules):
        raise UserError(
            f"{_key(*owner, 'retries')} would train a failed attempt on the reward of the next."
            " Turn it off, and set env.retries, which starts the episode afresh."
        )


def _refuse_unasked_hosted_endpoints(config: vf.EnvConfig, table: dict[str, Any]) -> None:
    for path, client in _clients(config):
        if PRIME_INFERENCE_HOST in client.base_url and client.base_url not in repr(table):
            raise UserError(
                f"{_key(*path, 'base_url')} is not set, so verifiers would send episodes to {client.base_url}."
                " Set it, to that address if you mean it."
            )


def _keep_keys_to_their_hosts(config: vf.EnvConfig, table: dict[str, Any]) -> None:
    """verifiers sends Prime's key to any `base_url`, and a taskset's default may do the same with OpenAI's."""
    for path, client in _clients(config):
        if client.api_key_var not in (_PRIME_KEY_VARIABLE, OPENAI_KEY_VARIABLE) or _names_a_key(table, *path):
            continue
        url = urlsplit(client.base_url)
        if is_openai(client.base_url):
            client.api_key_var = OPENAI_KEY_VARIABLE
        elif url.scheme == "https" and f".{url.hostname}".endswith(f".{PRIME_INFERENCE_HOST}"):
            client.api_key_var = _PRIME_KEY_VARIABLE
        else:
            client.api_key_var = _NO_KEY_VARIABLE


def _names_a_key(table: Any, *path: str | int) -> bool:
    """Whether the user wrote an `api_key_var` for the endpoint at `path`."""
    try:
        for key in path:
            table = table[key]
    except (LookupError, TypeError):
        return False
    return "api_key_var" in table


def _clients(value: Any, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], vf.BaseClientConfig]]:
    """Every endpoint in a config, judges among them, with the keys that lead to it."""
    if isinstance(value, vf.BaseClientConfig):
        yield path, value
    elif isinstance(value, BaseModel | dict | list):
        for key, child in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _clients(child, *path, key)


def _key(*path: str | int) -> str:
    """A key of verifiers' table, as our config spells it."""
    table = "env" if not path or path[0] in ("taskset", "agent") else "env.args"
    return ".".join(map(str, (table, *path)))
