"""Tells a user who brings a config from prime-rl what to write in place of each key that ramet does not take.

ramet shares most of its key names with prime-rl, another RL framework. The tables here cover the rest. They map a
*pattern* to a piece of advice:

- A pattern is a dotted key without list indices. It may end in `=value`, `={}` (any table) or `=[]` (any list).
- Patterns that share their advice are written in one string, with spaces between them.
- Advice puts ramet's keys in backticks, so that a test can check that they exist.
- `{trainer}`, `{model}` and `{seq_len}` stand for the keys that RL and SFT keep in different places.

`advice_for` puts the tables together for each command, and `validation` calls `explain_prime_rl_keys`.
"""

from functools import cache

from ramet.config.tree import Node

Advice = dict[str, str]
"""The advice for each pattern."""

_NO_MXFP8 = "MXFP8 is not supported yet. The nearest is `{model}.fp8 = true`."
_NO_REMOTE_CODE = "ramet runs no code from a model's repository. Use a model that transformers itself has."
_NO_PRIME_MONITOR = "Prime's hosted monitor is not supported yet. Use `monitors.wandb`, or run: ramet dashboard"
_NO_NIXL = 'NIXL is not supported yet. Set `weight_broadcast.type = "filesystem"`.'
_NO_DISAGGREGATION = "prefill/decode disaggregation is not supported yet. Size the engines in `deployment`."
_TOKENIZER = "the tokenizer is the model's own. To change it, set `renderer.chat_template` or `renderer.eos_token`."

# prime-rl takes the keys of these two tables both at the top and in the table of each process, such as `trainer`.
_PROCESS = {
    "log": "logging has no options. Each process writes to logs/ in the run directory.",
    "env_vars": "export the variables before you start ramet.",
    "tokenizer": _TOKENIZER,
}
_RUN_PROCESS = {
    "wandb": "write it as `monitors.wandb`.",
    "prime_monitor monitors.prime": _NO_PRIME_MONITOR,
    "resume ckpt.resume_step": "give --resume on the command line, alone or with a step or a checkpoint's path.",
}
_RUN = {
    "dry_run": "give --dry-run on the command line.",
    "clean clean_output_dir": "give --clean on the command line.",
    "dashboard": "a run starts no dashboard. Start it with: ramet dashboard",
    "run.dir": "the run's folder is `run.name`, under `output_dir`.",
    "monitors.file": "leave it out: metrics.jsonl and episodes.jsonl are always written.",
    "heartbeat.min_interval": "leave it out: `heartbeat.url` gets at most one request in 30 seconds.",
    "env_server_base_port": "leave it out: ramet starts and connects the environments' workers itself.",
}
_TRAINING = {
    "bench": "there is no benchmark mode. Set a small `max_steps`, and read time/step in metrics.jsonl.",
    "ckpt.output_dir": "checkpoints stay in the run directory. Put `output_dir` on the larger disk.",
    "ckpt.weights": "the final model is always written, as `export.dtype`. For a checkpoint's, run: ramet export",
    "ckpt.skip_optimizer ckpt.skip_scheduler ckpt.skip_dataloader ckpt.skip_progress": (
        "--resume restores everything. To take only the weights, set `model.name` to the checkpoint."
    ),
    "deployment.type": "leave it out: `deployment.num_train_nodes` and `deployment.num_infer_nodes` decide it.",
    "deployment.num_gpus": "write it as `deployment.num_train_devices`.",
    "deployment.num_nodes": "write it as `deployment.num_train_nodes`.",
    "deployment.num_infer_replicas": "set `deployment.num_infer_nodes` to the nodes of all replicas together.",
    "deployment.nodes_per_fsdp_group": "set `{model}.dp_replicate` to the number of groups.",
    "deployment.orchestrator_on_inference": "leave it out: ramet places the orchestrator itself.",
    "slurm.template_path slurm.project_dir slurm.shared_fs": (
        "ramet writes the job's script. Add to it with `slurm.options` and `slurm.pre_run_command`."
    ),
    "slurm.max_requeues slurm.cleanup_grace_period slurm.smoke_test": (
        "leave it out: a job that Slurm requeues resumes by itself. Other sbatch options go in `slurm.options`."
    ),
    "slurm.step_timeout": "set `watchdog.fail_after`.",
    "weight_broadcast.type=nixl slurm.launch_modelexpress": _NO_NIXL,
    "weight_broadcast.host weight_broadcast.port weight_broadcast.inference_world_size": (
        "leave it out: ramet works it out from `deployment`."
    ),
    "weight_broadcast.timeout": "set `inference.ready_timeout`.",
    "weight_broadcast.quantize_in_weight_transfer": "weights are sent unquantised. See `inference.vllm.quantization`.",
    "inference.deployment.type=disaggregated": _NO_DISAGGREGATION,
    "inference.deployment": "set `deployment.num_infer_devices` and `deployment.num_infer_nodes`.",
    "inference.server inference.router": (
        "ramet picks its engines' ports and routes to them itself. For running servers, set `inference.base_urls`."
    ),
    "inference.model": "the engines load `model.name`. Flags of vLLM go in `inference.vllm`.",
    "inference.parallel": "set `inference.vllm.tensor_parallel_size` and `inference.vllm.data_parallel_size`.",
    "inference.vllm_extra inference.gpu_memory_utilization inference.enable_prefix_caching inference.api_server_count "
    "inference.enable_expert_parallel inference.all2all_backend inference.enable_eplb inference.enable_dbo": (
        "flags of vLLM go in `inference.vllm`. ramet's own engine is sized by `inference.kv_cache_tokens`."
    ),
    "inference.kv_cache_offload": "give vLLM's own flags for it in `inference.vllm`.",
    "inference.enable_lora inference.max_lora_rank inference.max_loras inference.max_cpu_loras": (
        "leave it out: the engines follow `{model}.lora`."
    ),
    "inference.enable_return_routed_experts": "leave it out: the engines follow `{model}.router_replay`.",
    "inference.weight_broadcast": "write it once, at the top, as `weight_broadcast`.",
    "inference.seed": "write it once, at the top, as `seed`.",
}
_TRAINER = {
    "optim.type=sgd": 'there is no plain SGD. `{trainer}optim.type = "sign_sgd"` also keeps no state.',
    "optim.eps optim.nesterov scheduler.decay_shape gc matmul_precision": "leave it out: ramet has no such setting.",
    "memory_profiler_path trace_path": "leave it out: ramet has no profiler of its own.",
    "dist_timeout_seconds": "set `watchdog.fail_after` and `watchdog.rank_silence`.",
}
_ANY_MODEL = {
    "trust_remote_code": _NO_REMOTE_CODE,
    "vlm": "leave it out: ramet finds a model's vision tower itself.",
}
_TRAINER_MODEL = {
    "seq_len": "write it once, as `{seq_len}`.",
    "impl conversion_dir fusions dsa_backend": "leave it out: ramet runs the model's class from transformers.",
    "attn=flash_attention_2 attn=flash_attention_3 attn=flash_attention_4 attn=sdpa attn=eager": (
        'shared prefixes need ramet\'s own attention. Set `{model}.attn = "auto"`.'
    ),
    "compile={}": "it has no options. Set `{model}.compile = true`.",
    "ac.mode ac.targets": "whole blocks are always computed again. `{model}.ac.freq` says how many of them.",
    "ac_offloading": "set `{model}.ac.offload = true`.",
    "offload": "set `{model}.optim_cpu_offload`, to true or false.",
    "offload=full full_offload fsdp_cpu_offload": (
        "gradient offload is not supported yet. `{model}.optim_cpu_offload = true` offloads the optimizer's state."
    ),
    "optimization_dtype reduce_dtype": "leave it out: master weights and optimizer state are always fp32.",
    "reshard_after_forward": "leave it out: ramet has no such setting.",
    "fused_lm_head_token_chunk_size": "leave it out: the output head always runs in chunks.",
    "cp_style": "leave it out: `{model}.cp` alone sets context parallelism.",
    "cp_style=ring": "ring attention is not supported yet. `{model}.cp` alone sets context parallelism.",
    "moe ep_comm_backend": "the experts' options are `{model}.ep` and `{model}.experts_backend`.",
    "moe.dispatch.type=deepep ep_comm_backend=deepep": (
        "DeepEP is not supported yet. `{model}.ep` alone sets expert parallelism."
    ),
    "moe_router_dtype=bfloat16": 'set `{model}.moe_router_dtype = "compute"`.',
    "quantization": "for FP8 in the blocks' linear layers, set `{model}.fp8 = true`.",
    "quantization.type=mxfp8 moe.compute.type=mxfp8 moe.dispatch.transport=mxfp8": _NO_MXFP8,
    "vlm.freeze_vision_encoder": "write it as `{model}.freeze_vision_tower`.",
    "debug": "of its keys, ramet has only `{model}.force_balanced_routing`. For the others, save a small model.",
}
# These keys may be in a group of sources, such as `orchestrator.train`, or in one of its sources.
_SOURCES = {
    "num_examples": "write it as `select.limit`, or leave it out for all tasks.",
    "sampling.max_tokens": "write it as `sampling.max_completion_tokens`.",
    "sampling.min_p sampling.repetition_penalty": (
        "ramet's own sampling has no such setting. For an endpoint, put it in `sampling.extra_body`."
    ),
}
_SOURCE = {"serve": "ramet runs the environment itself. Size it with `env.workers` and `env.max_inflight`."}
_TRAIN_SOURCES = {
    "curriculum.sampler": "write its pools as `curriculum.pools`. An empty `curriculum` has the default ones.",
    "curriculum.gates": "leave it out: a group with no advantage already costs no training compute.",
}
_ONLINE_EVAL = {
    "skip_first_step retrigger_on_resume cancel_on_new_checkpoint": (
        "leave it out: evaluation runs before the first step, at every `interval`, and after the last step."
    ),
    "source.interval": "all sources share the `interval` of their table.",
}
_ALGORITHM = {
    "algo.sampling": 'to train on a frozen model\'s replies, set `algo.type = "sft"` and `algo.teacher`.',
    "algo.length_penalty.type": "leave it out: `algo.length_penalty` is always linear.",
    "algo.filter": "there is no filter by token. Choose whose messages are trained with `algo.roles`.",
}
_CLIENT = {
    "client.skip_model_check client.wait_for_ready_timeout client.admin_base_url": (
        "leave it out: ramet only sends chat requests to `client.base_url`, and tries each `client.max_retries` times."
    )
}
_RL = {
    "trainer.model.name orchestrator.model": "name the model once, at the top, as `model.name`.",
    "orchestrator.model.lora": "write it once, as `trainer.model.lora`.",
    "orchestrator.client orchestrator.model.client": (
        "for running servers, set `inference.base_urls` and `inference.api_key_var`."
    ),
    "trainer.weight_broadcast.type=nixl orchestrator.weight_broadcast.type=nixl": _NO_NIXL,
    "trainer.enable_router_replay": "write it as `trainer.model.router_replay`.",
    "trainer.loss.max_importance_ratio": "leave it out: the ratio's cap is always 1e4.",
    "trainer.data": "RL has no fake data. To try a trainer alone, run ramet sft with --data.type fake.",
    "trainer.rollout_transport orchestrator.rollout_transport rollout_transport orchestrator.num_train_workers "
    "orchestrator.pad_to_multiple_of orchestrator.env_server_base_port": (
        "leave it out: ramet connects its processes itself, as `deployment` lays them out."
    ),
    "orchestrator.token_batch_size": "a step is counted in episodes. Set `orchestrator.batch_size`.",
    "orchestrator.constant_trainer_batch_size": (
        "leave it out: a step takes `orchestrator.batch_size` finished episodes, and does not replace failed ones."
    ),
    "orchestrator.collect_inference_metrics": "leave it out: gauges are read at every `monitors.gauge_interval`.",
    "orchestrator.inference_metrics_roles": _NO_DISAGGREGATION,
    # The remaining keys come from earlier releases of prime-rl.
    "orchestrator.env orchestrator.train.env=[]": "write each as an item of `orchestrator.train.source`.",
    "orchestrator.eval.env=[]": "write each as an item of `orchestrator.eval.source`.",
    "orchestrator.sampling": "write it as `orchestrator.train.sampling`.",
    "orchestrator.rollouts_per_example": "write it as `orchestrator.group_size`.",
    "orchestrator.max_inflight_rollouts orchestrator.oversampling_factor": (
        "set `orchestrator.concurrency.max_inflight`."
    ),
    "max_async_level orchestrator.max_async_level": "set `orchestrator.max_off_policy_steps`.",
    "orchestrator.advantage": "choose the algorithm in `orchestrator.algo`.",
    "orchestrator.buffer": "for pools by difficulty, set `orchestrator.train.curriculum`.",
}
_SFT = {
    "data.micro_batch_size val.data.micro_batch_size": "a forward pass is sized in tokens. Set `micro_batch_tokens`.",
    "data.pack_function val.data.pack_function": "leave it out: examples are always packed, and never see each other.",
    "data.seed val.data.seed": "write it once, at the top, as `seed`.",
    "data.length data.input_ids": "fake data is always `data.size` random rows of `data.seq_len` tokens.",
    "val.eval_on_start": "leave it out: validation always runs before the first step.",
    "loss_impl": "leave it out: the output head always runs in chunks.",
    "eval.client": "for running servers, set `inference.base_urls` and `inference.api_key_var`.",
    "eval.concurrency": "limit a source with its `eval.source.env.max_inflight`.",
}
_EVAL = {"ckpt": "leave it out: --resume reads what is done from episodes.jsonl."}
_SERVE = {
    "vllm vllm_extra parallel gpu_memory_utilization enable_prefix_caching deployment router slurm": (
        "this command serves `model.name` with ramet's own engine, on one device. For vLLM, run: vllm serve"
    ),
    "model.max_model_len": "write it as `seq_len`.",
    "model.chat_template": "write it as `renderer.chat_template`.",
    "model.tool_call_parser model.reasoning_parser": (
        "parsers are learnt from the chat template. To name the format of tool calls, set `renderer.tool_parser`."
    ),
    "weight_broadcast enable_lora max_lora_rank": "leave it out: the server takes what the training run sends.",
}


def explain_prime_rl_keys(tree: Node, schema_name: str) -> str:
    """Return a line for each key or value that only prime-rl takes, or "" if there is none.

    The list is never cut short, so that a file can be ported in one edit.
    """
    advice_by_pattern = advice_for(schema_name)
    # A mistake in one source is often in all of them, so each key and its advice are reported once.
    lines: dict[tuple[str, str], str] = {}
    for key, node in tree.walk():
        if key and isinstance(key[-1], int):
            continue
        name = ".".join(part for part in key if isinstance(part, str)).replace("-", "_")
        advice = advice_by_pattern.get(f"{name}={_value_pattern(node)}") or advice_by_pattern.get(name)
        if advice:
            lines.setdefault((name, advice), f"{node.origin} (from prime-rl): {advice}")
    return "\n".join(lines.values())


def _value_pattern(node: Node) -> str:
    """Return a value as a pattern has it after its `=`."""
    if isinstance(node.value, dict):
        return "{}"
    if isinstance(node.value, list):
        return "[]"
    return str(node.value)


@cache
def advice_for(schema_name: str) -> Advice:
    """Return the advice for the root config with this class name, by single pattern. Other schemas have none."""
    if schema_name == "RLConfig":
        return _fill_in_keys(_rl_advice(), trainer="trainer.", model="trainer.model", seq_len="seq_len")
    if schema_name == "SFTConfig":
        return _fill_in_keys(_sft_advice(), trainer="", model="model", seq_len="data.seq_len")
    if schema_name == "EvalConfig":
        return _run_advice() | _sources_advice("") | _under("", _EVAL | _CLIENT)
    if schema_name == "ServeConfig":
        return _under("", _PROCESS | _SERVE | {"model.trust_remote_code": _NO_REMOTE_CODE})
    return {}


def _rl_advice() -> Advice:
    advice = _run_advice() | _training_advice("trainer.") | _under("", _RL)
    # prime-rl repeats these keys in the table of each process. ramet has them only at the top.
    trainer_keys = ["ckpt", "max_steps", "output_dir", "monitors", "heartbeat", "weight_broadcast"]
    orchestrator_keys = [*trainer_keys, "seq_len", "renderer", "seed"]
    for process, keys in {"trainer.": trainer_keys, "orchestrator.": orchestrator_keys}.items():
        moved = {key: f"write it once, at the top, as `{key}`." for key in keys}
        advice |= _under(process, _PROCESS | _RUN_PROCESS | moved)
    for table in ("orchestrator.train.", "orchestrator.train.source."):
        advice |= _under(table, _TRAIN_SOURCES | _ALGORITHM)
    advice |= _under("orchestrator.", _ALGORITHM)
    advice |= _sources_advice("orchestrator.train.")
    advice |= _sources_advice("orchestrator.eval.")
    return advice | _under("orchestrator.eval.", _ONLINE_EVAL)


def _sft_advice() -> Advice:
    advice = _run_advice() | _training_advice("") | _sources_advice("eval.")
    return advice | _under("eval.", _ONLINE_EVAL) | _under("", _SFT)


def _run_advice() -> Advice:
    """Return the advice that every command with a run directory shares."""
    return _under("", _PROCESS | _RUN_PROCESS | _RUN) | _under("model.", _ANY_MODEL)


def _training_advice(trainer_prefix: str) -> Advice:
    """Return the advice that RL and SFT share, for a config that has the trainer's keys under this prefix."""
    advice = _under("", _TRAINING) | _under("inference.", _PROCESS) | _under(trainer_prefix, _TRAINER)
    return advice | _under(f"{trainer_prefix}model.", _ANY_MODEL | _TRAINER_MODEL)


def _sources_advice(group_prefix: str) -> Advice:
    """Return the advice for a group of sources, and for each source in it."""
    return _under(group_prefix, _SOURCES) | _under(f"{group_prefix}source.", _SOURCES | _SOURCE)


def _under(prefix: str, table: Advice) -> Advice:
    """Split a table's strings of patterns into single patterns, and put a prefix before each."""
    return {prefix + pattern: advice for patterns, advice in table.items() for pattern in patterns.split()}


def _fill_in_keys(table: Advice, **keys: str) -> Advice:
    """Replace `{trainer}`, `{model}` and `{seq_len}` in each piece of advice."""
    return {pattern: advice.format(**keys) for pattern, advice in table.items()}
