"""What a `config.json` of format 1 must not pass on, whether its run is resumed or it starts a new one.

The migration of format 1: a run that was started then keeps the defaults of that time on every resume.
"""

from typing import Any

from pydantic import BaseModel

from ramet.config.schemas import CommandConfig, EvalConfig, RLConfig, SFTConfig, TrainingConfig
from ramet.config.stored import is_stored
from ramet.config.tree import Node
from ramet.config.validation import CAPS
from ramet.data.config import DataConfig, ReaderConfig
from ramet.env.builtin.config import BUILTINS, HELD_OUT_SEED, HELD_OUT_SPLIT
from ramet.orchestrate.config import EvalSources, SamplingConfig, SourceConfig, TrainSources
from ramet.redaction import PASSTHROUGH_TABLES
from ramet.web.config import OPENAI_KEY_VARIABLE


def without_format_1_leftovers(tree: Node) -> Node:
    """Return one file's tree. Later files and flags can still set what is taken out here."""
    nodes = dict(tree.walk())
    # Later formats store `send_seed` with every model that samples.
    if not is_stored(tree) or any(key[-1:] == ("send_seed",) for key in nodes):
        return tree

    # Format 1 stored the default variable, which would pass for one that the user has named.
    for key, node in nodes.items():
        is_ours = key[-1:] == ("api_key_var",) and (key[0] in ("client", "models") or key[-2:-1] == ("teacher",))
        if is_ours and node.value == OPENAI_KEY_VARIABLE:
            node.value = None

    # Format 1 took any number for a bound that was meant to be none.
    for key, node in nodes.items():
        if key and key[-1] in CAPS and isinstance(node.value, int | float) and not PASSTHROUGH_TABLES.intersection(key):
            node.value = min(node.value, CAPS[str(key[-1])])

    # An evaluation of an endpoint ignored its renderer, which is now refused.
    base_url = nodes.get(("client", "base_url"))
    if base_url and base_url.value:
        tree.value.pop("renderer", None)
    return tree


def keep_format_1_defaults(config: CommandConfig, stored: dict[str, Any]) -> None:
    """Give each key that the config does not set the value that makes the run go on as it did.

    `stored` is the config of the run's last attempt, as it was written.
    """
    _default(config.renderer, "allow_markers", True)
    _default(config.renderer, "allow_empty_messages", True)
    _default(config.renderer, "allow_omitted", ["tools", "tool_calls", "text", "reasoning", "messages", "arguments"])
    for model in config.models.values():
        _keep_sampling_defaults(model.sampling)
    if isinstance(config, TrainingConfig):
        _default(config.ckpt, "keep_timed", None)
        if config.training_model.lora:
            _default(config.training_model.lora, "trainable_token_indices", [])
    if isinstance(config, SFTConfig):
        _keep_data_defaults(config.data)
        if config.val:
            _keep_data_defaults(config.val.data)
            _default(config.val, "allow_overlap", True)
            config.val.data.splits = config.val.data.splits or ["train"]
        _keep_eval_defaults(config.eval, stored.get("eval"))
    if isinstance(config, RLConfig):
        _keep_train_defaults(config.orchestrator.train)
        _keep_eval_defaults(config.orchestrator.eval, stored["orchestrator"].get("eval"))
    if isinstance(config, EvalConfig):
        _keep_eval_defaults(config, stored)


def _keep_data_defaults(data: DataConfig) -> None:
    data.seq_len = data.seq_len or 2048
    _default(data.columns, "detect", False)
    _default(data, "drop_invalid_rows", True)  # It passed over rows that have no message to train.
    if len(data.parts) > 1 and not data.probabilities:
        data.probabilities = [1.0] * len(data.parts)
    if data.name:
        from ramet.data.format_1 import format_1_reader_settings

        settings = format_1_reader_settings(data.name, data.parts)
        _default(data, "reader", ReaderConfig(**settings["reader"]))
        _default(data, "files", settings.get("files"))


def _keep_train_defaults(sources: TrainSources) -> None:
    _default(sources, "stopping_strategy", "all_exhausted_without_replacement")
    for source in sources.source:
        _default(source, "ratio", 1.0)
        _default(source.select, "shuffle", False)
        _keep_source_defaults(source)


def _keep_eval_defaults(sources: EvalSources | None, stored: dict[str, Any] | None) -> None:
    """A source that was added on a resume stays held out, since the run never played its training tasks."""
    if sources is None:
        return
    _default(sources, "allow_overlap", True)
    stored_args = {source["name"]: source["env"].get("args", {}) for source in stored["source"]} if stored else {}
    for source in sources.source:
        was_held_out = source.name not in stored_args or _is_held_out(stored_args[source.name])
        if not (was_held_out and source.env.id in BUILTINS and _is_held_out(source.env.args)):
            _default(source, "allow_overlap", True)
            _keep_source_defaults(source)


def _is_held_out(args: dict[str, Any]) -> bool:
    return args.get("split") == HELD_OUT_SPLIT or args.get("seed") == HELD_OUT_SEED


def _keep_source_defaults(source: SourceConfig) -> None:
    _default(source.env, "max_error_share", 1.0)
    _default(source.env, "train_unfinished", False)
    _default(source.env.timeout, "rollout", None)
    for limit in ("calls", "tokens", "overflows"):
        _default(source.env.budget, limit, None)
    _keep_sampling_defaults(source.sampling)
    # The arguments of a built-in environment have been filled in by now, so a default is known only by its value.
    if source.env.id == "reasoning-gym":
        _keep_gym_defaults(source.env.args)
    if source.env.id == "dataset":
        _keep_dataset_defaults(source.env.args)


def _keep_gym_defaults(args: dict[str, Any]) -> None:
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
    from ramet.data.format_1 import format_1_reader_settings

    settings = format_1_reader_settings(args["name"], [(args["subset"], args["split"])])
    args["reader"] = args["reader"] | settings["reader"]
    args["files"] = args["files"] or settings.get("files")


def _keep_sampling_defaults(sampling: SamplingConfig) -> None:
    _default(sampling, "temperature", 1.0)
    _default(sampling, "top_p", 1.0)
    _default(sampling, "send_seed", True)


def _default(table: BaseModel, key: str, value: Any) -> None:
    if key not in table.model_fields_set:
        setattr(table, key, value)
