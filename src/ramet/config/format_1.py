"""Lets a run that was stored in format 1, the first version of the run directory, go on as it began.

Since that format, options have been added and defaults have changed. Two steps make up for that:

- `upgrade_format_1_config` corrects the stored values that would now mean something else. The loader calls it on every
  file and dict, whether that resumes its run or starts a new one.
- `keep_format_1_defaults` gives the unset options their earlier defaults. It is called on every resume of such a run.
"""

from typing import Any

from pydantic import BaseModel

from ramet.config.schemas import CommandConfig, EvalConfig, RLConfig, SFTConfig, TrainingConfig
from ramet.config.stored import is_stored_config
from ramet.config.tree import Key, Node
from ramet.config.validation import MAX_BOUNDS
from ramet.data.config import DataConfig, ReaderConfig
from ramet.env.builtin.config import BUILTINS, HELD_OUT_SEED, HELD_OUT_SPLIT
from ramet.orchestrate.config import EvalSources, SamplingConfig, SourceConfig, TrainSources
from ramet.redaction import PASSTHROUGH_TABLES
from ramet.web.config import OPENAI_KEY_VARIABLE


def upgrade_format_1_config(tree: Node) -> None:
    """Edit one file's tree in place, if it is a stored config of format 1. Later files and flags still override it."""
    nodes = {key: node for key, node in tree.walk() if key}
    # Later formats store `send_seed` with every model that samples.
    if not is_stored_config(tree) or any(key[-1] == "send_seed" for key in nodes):
        return

    for key, node in nodes.items():
        # Format 1 stored the default `api_key_var`, which would now be taken for the user's own choice.
        if _is_endpoint_key_variable(key) and node.value == OPENAI_KEY_VARIABLE:
            node.value = None
        # Format 1 took any number, however large, for a bound that was never meant to be reached.
        is_bound = key[-1] in MAX_BOUNDS and not PASSTHROUGH_TABLES.intersection(key)
        if is_bound and isinstance(node.value, int | float):
            node.value = min(node.value, MAX_BOUNDS[str(key[-1])])

    # An evaluation of an endpoint used to ignore its `renderer` table, which is now refused there.
    base_url = nodes.get(("client", "base_url"))
    if base_url and base_url.value:
        tree.value.pop("renderer", None)


def _is_endpoint_key_variable(key: Key) -> bool:
    """Return whether a key is the `api_key_var` of an evaluated endpoint, a frozen model or a teacher."""
    return key[-1] == "api_key_var" and (key[0] in ("client", "models") or key[-2:-1] == ("teacher",))


def keep_format_1_defaults(config: CommandConfig, stored: dict[str, Any]) -> None:
    """Give each option that the config leaves unset the value that makes the run go on as it did.

    `stored` is the config of the run's last attempt, as it was written.
    """
    _set_if_unset(config.renderer, "allow_markers", True)
    _set_if_unset(config.renderer, "allow_empty_messages", True)
    every_omission = ["tools", "tool_calls", "text", "reasoning", "messages", "arguments"]
    _set_if_unset(config.renderer, "allow_omitted", every_omission)
    for model in config.models.values():
        _keep_sampling_defaults(model.sampling)
    if isinstance(config, TrainingConfig):
        _set_if_unset(config.ckpt, "keep_timed", None)
        if config.training_model.lora:
            _set_if_unset(config.training_model.lora, "trainable_token_indices", [])
    if isinstance(config, SFTConfig):
        _keep_data_defaults(config.data)
        if config.val:
            _keep_data_defaults(config.val.data)
            _set_if_unset(config.val, "allow_overlap", True)
            config.val.data.splits = config.val.data.splits or ["train"]
        _keep_eval_defaults(config.eval, stored.get("eval"))
    if isinstance(config, RLConfig):
        _keep_train_defaults(config.orchestrator.train)
        _keep_eval_defaults(config.orchestrator.eval, stored["orchestrator"].get("eval"))
    if isinstance(config, EvalConfig):
        _keep_eval_defaults(config, stored)


def _keep_data_defaults(data: DataConfig) -> None:
    data.seq_len = data.seq_len or 2048
    _set_if_unset(data.columns, "detect", False)
    _set_if_unset(data, "drop_invalid_rows", True)  # Format 1 skipped rows that have no message to train.
    if len(data.parts) > 1 and not data.probabilities:
        data.probabilities = [1.0] * len(data.parts)
    if data.name:
        settings = _reader_settings(data.name, data.parts)
        _set_if_unset(data, "reader", ReaderConfig(**settings["reader"]))
        _set_if_unset(data, "files", settings.get("files"))


def _keep_train_defaults(sources: TrainSources) -> None:
    _set_if_unset(sources, "stopping_strategy", "all_exhausted_without_replacement")
    for source in sources.source:
        _set_if_unset(source, "ratio", 1.0)
        _set_if_unset(source.select, "shuffle", False)
        _keep_source_defaults(source)


def _keep_eval_defaults(sources: EvalSources | None, stored: dict[str, Any] | None) -> None:
    """Let evaluation use the training tasks, as it did in format 1.

    A built-in environment keeps its held-out tasks if it already had them, or if its source was added on a resume.
    """
    if sources is None:
        return
    _set_if_unset(sources, "allow_overlap", True)
    stored_sources = stored["source"] if stored else []
    stored_args = {source["name"]: source["env"].get("args", {}) for source in stored_sources}
    for source in sources.source:
        is_new_or_was_held_out = source.name not in stored_args or _is_held_out(stored_args[source.name])
        is_held_out = source.env.id in BUILTINS and _is_held_out(source.env.args)
        if not (is_new_or_was_held_out and is_held_out):
            _set_if_unset(source, "allow_overlap", True)
            _keep_source_defaults(source)


def _is_held_out(args: dict[str, Any]) -> bool:
    return args.get("split") == HELD_OUT_SPLIT or args.get("seed") == HELD_OUT_SEED


def _keep_source_defaults(source: SourceConfig) -> None:
    _set_if_unset(source.env, "max_error_share", 1.0)
    _set_if_unset(source.env, "train_unfinished", False)
    _set_if_unset(source.env.timeout, "rollout", None)
    for limit in ("calls", "tokens", "overflows"):
        _set_if_unset(source.env.budget, limit, None)
    _keep_sampling_defaults(source.sampling)
    # The arguments of a built-in environment have been filled in by now, so a default is known only by its value.
    if source.env.id == "reasoning-gym":
        _keep_reasoning_gym_defaults(source.env.args)
    if source.env.id == "dataset":
        _keep_dataset_defaults(source.env.args)


def _keep_reasoning_gym_defaults(args: dict[str, Any]) -> None:
    args["consolation"] = True
    if args["seed"] in (None, HELD_OUT_SEED):
        args["seed"] = 0


def _keep_dataset_defaults(args: dict[str, Any]) -> None:
    args["columns"] = args["columns"] | {"detect": False}
    args["reward"] = args["reward"] or "exact"
    args["bad_answers"] = "keep"
    args["long_prompts"] = "fail"
    if args["split"] in (None, HELD_OUT_SPLIT):
        args["split"] = "train"
    settings = _reader_settings(args["name"], [(args["subset"], args["split"])])
    args["reader"] = args["reader"] | settings["reader"]
    args["files"] = args["files"] or settings.get("files")


def _keep_sampling_defaults(sampling: SamplingConfig) -> None:
    _set_if_unset(sampling, "temperature", 1.0)
    _set_if_unset(sampling, "top_p", 1.0)
    _set_if_unset(sampling, "send_seed", True)


def _reader_settings(name: str, parts: list[Any]) -> dict[str, Any]:
    """Return the `reader` and `files` options under which a dataset is read as it was in format 1."""
    # The import is late because it brings in the data readers, which would slow down `--help`.
    from ramet.data.format_1 import format_1_reader_settings

    return format_1_reader_settings(name, parts)


def _set_if_unset(table: BaseModel, key: str, value: Any) -> None:
    if key not in table.model_fields_set:
        setattr(table, key, value)
