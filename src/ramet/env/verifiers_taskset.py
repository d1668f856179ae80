"""Runs a taskset of the `verifiers` library as an `Environment`. A source chooses this with `env.taskset`.

verifiers runs each episode with its own agents and rewards. This module points those agents at the episode's
OpenAI-compatible endpoint, so that their model calls are recorded and trained on, and turns verifiers' traces into a
`Result`. It also replaces or refuses those defaults of verifiers that would send data or keys off the machine.

Only the workers of such a source import this module.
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

_PRIME_KEY_VARIABLE = "PRIME_API_KEY"
_NO_KEY_VARIABLE = "RAMET_NO_API_KEY"
"""A variable that is never set. verifiers needs the name of one, and sends a placeholder key when it is unset."""

_KeyPath = tuple[str | int, ...]


def environment(table: dict[str, Any]) -> Environment:
    """Build the environment that `table` describes. It has the keys of verifiers' own `[env]` table."""
    # A taskset's id may have the form `owner/name@version`.
    package = table["taskset"]["id"].rpartition("/")[2].partition("@")[0]
    code_versions.start_tracking(package.replace("-", "_").lower())

    config = resolve_config(table)
    env_class = _with_seats(vf.environment_class(config.taskset.id, config.id))
    env = env_class(config)

    def iterate_tasks() -> Iterator[Task]:
        return map(_task_as_dict, env.taskset)

    tasks = list(iterate_tasks()) if env.taskset.bounded else iterate_tasks
    return Environment(tasks, partial(_rollout, env), setup=env.serving)


def _task_as_dict(task: vf.Task[Any, Any, Any]) -> Task:
    """Return the task's data. A task without an id gets no "id" key, so that its index becomes its id."""
    data = task.data.model_dump(mode="json")
    return {key: value for key, value in data.items() if key != "id" or value is not None}


# Running an episode


@dataclass
class _SeatAssignment:
    """Connects each of verifiers' agents, in one episode, to the `Policy` (seat) that answers its model calls."""

    policy: Policy
    roles: dict[str, vf.AgentConfig]
    """The config of each agent, by the name of its role."""
    open_clients: ExitStack
    trained_roles: set[str] = field(default_factory=set)

    def connect(self, role: str, agent: vf.Agent) -> None:
        """Point an agent's client at the seat for its role, and note whether that role is trained."""
        # A shared interception server would keep a client for every key that it sees, and each episode has new keys.
        agent.interception = None
        config = self.roles[role]
        if config.client is not None:  # The agent has an endpoint of its own, whose calls are not recorded.
            return
        if config.model is None:
            if not agent.trainable:
                raise UserError(f"The agent {role!r} is not to be trained. Set its `model` to one of `[models]`.")
            self.trained_roles.add(role)
        is_only_agent = len(self.roles) == 1 and role in self.trained_roles
        seat = self.policy if is_only_agent else self.policy.seat(role, config.model)
        agent.ctx = replace(agent.ctx, client=self.open_clients.enter_context(_client_config(seat)))


_current_seats: ContextVar[_SeatAssignment] = ContextVar("current_seats")


def _with_seats(env_class: Any) -> Any:
    """Return a subclass of a verifiers `Env` that connects its agents to the current episode's seats."""

    # `Env.setup` is the only hook that sees an episode's agents before they run.
    async def setup(self: vf.Env[Any], agents: vf.Agents[Any]) -> None:
        await env_class.setup(self, agents)
        seats = _current_seats.get()
        for role in seats.roles:
            seats.connect(role, getattr(agents, role))

    return type(env_class.__name__, (env_class,), {"setup": setup})


@contextmanager
def _client_config(policy: Policy) -> Iterator[vf.EvalClientConfig]:
    """Yield the config of a verifiers client that calls `policy`."""
    # verifiers reads a key only from an environment variable, and hides names with API_KEY from its subprocesses.
    variable = f"RAMET_API_KEY_{uuid.uuid4().hex}"
    os.environ[variable] = policy.api_key
    os.unsetenv(variable)  # The key stays in `os.environ`, but a process that a reward starts does not inherit it.
    try:
        yield vf.EvalClientConfig(base_url=policy.base_url, api_key_var=variable)
    finally:
        del os.environ[variable]


async def _rollout(env: vf.Env[Any], task: Task, policy: Policy) -> Result:
    task_type = env.taskset.task_type()
    verifiers_task = task_type(task_type.data_type().model_validate(task), env.config.taskset.task)
    with ExitStack() as open_clients:
        seats = _SeatAssignment(policy, agent_config_fields(env.config), open_clients)
        _current_seats.set(seats)
        model = vf.ModelContext("policy", open_clients.enter_context(_client_config(policy)))
        episode = await env.run_episode(verifiers_task, model)

    traces = [trace for trace in episode.traces if trace.agent.name in seats.trained_roles]
    if not env.complete(episode) or not all(trace.ok for trace in traces):
        raise _episode_error(episode)
    _check_rewards(traces)
    return _result_of_traces(traces, by_seat=len(seats.roles) > 1)


def _episode_error(episode: vf.Episode[Any, Any, Any]) -> UserError:
    """Return an exception for the first error that verifiers recorded in a failed episode."""
    errors = [error for trace in episode.traces if not trace.ok for error in trace.errors]
    errors += episode.errors
    if not errors:
        return UserError("verifiers calls the episode incomplete, and gives no reason.")
    first = errors[0]
    # Failures are counted by the name of their exception class, which verifiers has kept only as text.
    error_class = type(first.type, (UserError,), {})
    return error_class(f"{first.type}: {first.message}\n{first.traceback or ''}".rstrip())


def _check_rewards(traces: list[vf.Trace[Any, Any, Any]]) -> None:
    """Raise `UserError` unless each trained agent has exactly one reward. verifiers would count a missing one as 0."""
    if not traces:
        raise UserError("No agent used the policy. Leave `model` and `client` unset for the agent to be trained.")
    role, runs = Counter(trace.agent.name for trace in traces).most_common(1)[0]
    if runs > 1:
        raise UserError(f"The agent {role!r} ran {runs} times in one episode, and a seat has only one reward.")
    if not any(trace.rewards for trace in traces):
        raise UserError("The episode has no reward. Give the task a `@vf.reward` method.")
    for trace in traces:
        for name, reward in trace.rewards.items():
            if reward is None:
                raise UserError(f"verifiers did not compute the reward {name!r}.")


def _result_of_traces(traces: list[vf.Trace[Any, Any, Any]], by_seat: bool) -> Result:
    """Combine the trained agents' traces into one result.

    With `by_seat`, each agent keeps its own reward, and its parts, metrics and info are named `<role>/<name>`.
    """
    parts: dict[str, float] = {}
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}
    for trace in traces:
        prefix = f"{trace.agent.name}/" if by_seat else ""
        parts |= {prefix + name: reward.value for name, reward in trace.rewards.items() if reward is not None}
        metrics |= {prefix + name: value for name, value in trace.metrics.items() if value is not None}
        info[f"{prefix}stop_condition"] = trace.stop_condition
        info |= {prefix + name: value for name, value in trace.info.items()}
    rewards = {trace.agent.name: trace.reward for trace in traces}
    return Result(rewards if by_seat else traces[0].reward, parts, metrics, info)


# Resolving verifiers' config


def resolve_config(table: dict[str, Any]) -> vf.EnvConfig:
    """Validate verifiers' `[env]` table, and return its config without the defaults that would leave the machine."""
    try:
        config = vf.resolve_env_config(copy.deepcopy(table))
    except ValidationError as error:
        problems = [f"  {_config_key(*problem['loc'])}: {problem['msg']}" for problem in error.errors()]
        raise UserError("\n".join(["verifiers refuses these keys:", *problems])) from None
    except ModuleNotFoundError as error:
        raise UserError(f"verifiers: {error} The import failed with: {error.__cause__ or error}") from None
    if "interception" in table:
        raise UserError("env.args.interception has no effect: each run of an agent has a server of its own.")
    _refuse_retries(config.retries)
    _refuse_default_hosted_endpoints(config, table)
    _restrict_default_api_keys(config, table)

    for role, agent in agent_config_fields(config).items():
        _refuse_retries(agent.retries, role)
        if runtime_is_local(agent.runtime) or "type" in (table.get(role) or {}).get("runtime", {}):
            continue
        # The user chose no runtime, and verifiers' default is a cloud sandbox. The agent runs here instead.
        _refuse_unsandboxed_commands(config.agent_harnesses()[role], role)
        setattr(config, role, agent.model_copy(update={"runtime": vf.SubprocessConfig()}))
    return config


def _refuse_unsandboxed_commands(harness: vf.HarnessConfig, role: str) -> None:
    """Refuse a harness that runs the model's commands, since a user who relies on the default expects a sandbox."""
    if vf.load_harness(harness).EXECUTES_CODE:
        raise UserError(
            f"The harness {harness.id!r} runs the model's commands, so say where: set "
            f'{_config_key(role, "runtime.type")} to "docker" or another sandbox, or to "subprocess" to run them on '
            f'this machine as you. For a chat without a shell, set {_config_key(role, "harness.id")} = "null".'
        )


def _refuse_retries(retries: vf.RetryConfig, *path: str) -> None:
    if retries.max_retries or any(rule.max_retries for rule in retries.rules):
        raise UserError(
            f"{_config_key(*path, 'retries')} would train a failed attempt on the reward of the next. "
            "Turn it off, and set env.retries, which starts the episode afresh."
        )


def _refuse_default_hosted_endpoints(config: vf.EnvConfig, table: dict[str, Any]) -> None:
    """Refuse a judge or client that would use Prime's hosted endpoint without the user having written its address."""
    for path, client in _find_clients(config):
        if PRIME_INFERENCE_HOST in client.base_url and client.base_url not in repr(table):
            raise UserError(
                f"{_config_key(*path, 'base_url')} is not set, so verifiers would send episodes to {client.base_url}. "
                "Set it to your own endpoint, or to that address if that is what you want."
            )


def _restrict_default_api_keys(config: vf.EnvConfig, table: dict[str, Any]) -> None:
    """Send Prime's and OpenAI's keys only to their own hosts, unless the user has named the key for an endpoint.

    By default verifiers sends Prime's key to any `base_url`, and a taskset's defaults may do the same with OpenAI's.
    """
    for path, client in _find_clients(config):
        if client.api_key_var not in (_PRIME_KEY_VARIABLE, OPENAI_KEY_VARIABLE) or _user_named_key(table, path):
            continue
        url = urlsplit(client.base_url)
        if is_openai(client.base_url):
            client.api_key_var = OPENAI_KEY_VARIABLE
        elif url.scheme == "https" and f".{url.hostname}".endswith(f".{PRIME_INFERENCE_HOST}"):
            client.api_key_var = _PRIME_KEY_VARIABLE
        else:
            client.api_key_var = _NO_KEY_VARIABLE


def _user_named_key(table: Any, path: _KeyPath) -> bool:
    """Tell whether the user wrote an `api_key_var` for the endpoint at `path`."""
    try:
        for key in path:
            table = table[key]
    except (LookupError, TypeError):
        return False
    return "api_key_var" in table


def _find_clients(value: Any, path: _KeyPath = ()) -> Iterator[tuple[_KeyPath, vf.BaseClientConfig]]:
    """Yield every endpoint in a config, including those of judges, with the keys that lead to it."""
    if isinstance(value, vf.BaseClientConfig):
        yield path, value
    elif isinstance(value, BaseModel | dict | list):
        children = enumerate(value) if isinstance(value, list) else dict(value).items()
        for key, child in children:
            yield from _find_clients(child, (*path, key))


def _config_key(*path: str | int) -> str:
    """Spell a key of verifiers' table as the user writes it in a ramet config."""
    table = "env" if not path or path[0] in ("taskset", "agent") else "env.args"
    return ".".join(map(str, (table, *path)))
