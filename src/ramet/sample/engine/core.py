"""The embedded engine: continuous batching on the model that the trainer trains. A step is schedule, run, record."""

import resource
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import psutil
import torch

from ramet.errors import UserError
from ramet.model import packed_weights
from ramet.model.language_model import LanguageModel
from ramet.records import Request
from ramet.sample.config import EngineConfig
from ramet.sample.engine.model_runner import ModelRunner, PathRunner
from ramet.sample.engine.prefix_cache import PrefixCache
from ramet.sample.engine.sampler import SampledToken
from ramet.sample.engine.scheduler import CPU_SHARES, GPU_SHARES, Client, ScheduledBatch, Scheduler, SequenceState
from ramet.system.host_memory import total_host_memory

CPU_CACHE_BYTES = 2**30
SPARE_ADDRESS_BYTES = 2**28
MAX_RUNNING = 256
MAX_RUNNING_PATHS = 8
"""They run one after another, so more would gain nothing, and each may hold a large recurrent state."""


class Engine:
    def __init__(
        self,
        model: LanguageModel,
        config: EngineConfig,
        seq_len: int,
        decode: Callable[[list[int]], str],
        highest_token: int | None = None,
    ) -> None:
        """`highest_token` is the tokenizer's. If the embedding has it, prompts need no search for stray tokens."""
        self.model, self._decode = model, decode
        self._rows: int = model.hf_model.get_input_embeddings().num_embeddings
        self._embeds_every_token = highest_token is not None and highest_token < self._rows
        capacity = config.kv_cache_tokens
        if capacity == "auto":
            capacity = max(seq_len, _default_capacity(model))
        elif model.shares_prefixes:  # Any other model holds only what its running jobs need.
            _refuse_a_cache_beyond_memory(model, capacity)
        step_tokens = 1024 if model.device.type == "cpu" else 8192
        shares = CPU_SHARES if model.device.type == "cpu" else GPU_SHARES
        max_running = MAX_RUNNING
        if not model.shares_prefixes:
            max_running = MAX_RUNNING_PATHS
            # Each job has a forward pass of its own, and its prompt runs whole.
            shares = replace(shares, jobs=1, most_tokens=step_tokens, least_tokens=step_tokens)
        self.scheduler = Scheduler(PrefixCache(capacity), step_tokens, max_running, shares)
        self._runner = ModelRunner(model, capacity) if model.shares_prefixes else PathRunner(model)
        self._numbers = count()
        self.version: int | None = None
        """None for a frozen model, which is never published."""
        self.computed_tokens = self.sampled_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request, client: Client | None = None, targets: Sequence[int] = ()) -> SequenceState:
        length, capacity = len(request.prompt_ids) + request.max_tokens, self.scheduler.cache.capacity
        if not request.prompt_ids or request.max_tokens < 1 or length > capacity:
            raise ValueError(f"A request needs a prompt, a token to sample, and at most {capacity} tokens in all.")
        if not 0 < request.top_p <= 1 or (request.top_k is not None and request.top_k < 1):
            raise ValueError("A request's top_p must be above 0 and at most 1, and its top_k at least 1 or None.")
        highest = 0 if self._embeds_every_token else max(request.prompt_ids)
        if highest >= self._rows:
            raise UserError(
                f"A prompt has the token {self._decode([highest])!r} (id {highest}), and the model's embedding has "
                f"only {self._rows} rows. Remove that token from the prompt, or resize the embedding."
            )
        # The cache has no logits, so a prompt that is scored must run even where another job has run it.
        reuses = self.model.shares_prefixes and not targets
        salt = f"shared {request.cache_salt}" if reuses else f"own {next(self._numbers)}"
        job = SequenceState(request, list(request.prompt_ids), salt=salt, client=client, targets=list(targets))
        self.scheduler.waiting.append(job)
        return job

    def step(self) -> list[SequenceState]:
        """Returns the jobs that finished."""
        plan = self.scheduler.plan()
        drawn = self._runner.run(plan)
        self.computed_tokens += sum(len(job.slots) - start for job, start in plan.spans)
        self.sampled_tokens += len(drawn)
        finished = [job for job, token in zip(plan.to_sample, drawn, strict=True) if self._record(job, token)]
        for job in finished:
            self.scheduler.remove(job)
            job.state = None
            job.completion.routes = np.stack(job.routes) if job.routes else None
        return finished

    def publish(self, version: int) -> None:
        """The model's weights are now `version`. Jobs in flight go on, with the keys and values that they have."""
        if version != self.version:
            packed_weights.drop_trained(self.model)
        packed_weights.build_missing(self.model)
        self.scheduler.cache.start_version()
        self.version = version

    def _record(self, job: SequenceState, drawn: SampledToken) -> bool:
        request, completion = job.request, job.completion
        job.tokens.append(drawn.token)
        completion.token_ids.append(drawn.token)
        completion.logprobs.append(drawn.logprob)
        if drawn.likeliest:
            completion.top_logprobs.append(drawn.likeliest)
        if drawn.sampling_mask is not None and request.return_sampling_mask:
            completion.sampling_mask = completion.sampling_mask or []
            completion.sampling_mask.append(drawn.sampling_mask)
        if self.version is not None and completion.versions[-1:] != [self.version]:
            completion.versions.append(self.version)
            job.version_starts.append(len(completion.token_ids) - 1)
        if drawn.token in request.stop_ids or self._wrote_stop_string(job):
            completion.finish_reason = "stop"
        return completion.finish_reason == "stop" or len(completion.token_ids) == request.max_tokens

    def _wrote_stop_string(self, job: SequenceState) -> bool:
        if not (stops := job.request.stop):
            return False
        # A token holds at least a byte. One more, as a decoder may drop the first token's leading space.
        tail = self._decode(job.completion.token_ids[-max(len(stop.encode()) for stop in stops) - 1 :])
        return any(stop in tail for stop in stops)


def default_cache_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.cuda.get_device_properties(device).total_memory // 5
    # Under `ulimit -v`, the whole cache counts from the first step, however little of it is used.
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    left = limit - psutil.Process().memory_info().vms
    if limit == resource.RLIM_INFINITY or left >= CPU_CACHE_BYTES + SPARE_ADDRESS_BYTES:
        return CPU_CACHE_BYTES
    return max(0, left) // 2


def _refuse_a_cache_beyond_memory(model: LanguageModel, capacity: int) -> None:
    """The cache evicts nothing until it is full, so in time all of it is used."""
    device = model.device
    memory = total_host_memory() if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory
    size = capacity * model.cache_bytes_per_token
    if size > memory:
        raise UserError(
            f"inference.kv_cache_tokens ({capacity:,}) needs {size / 1e9:.1f} GB for this model, and the device has "
            f'{memory / 1e9:.1f} GB. Lower it, or set it to "auto".'
        )


def _default_capacity(model: LanguageModel) -> int:
    budget = default_cache_bytes(model.device)
    if not model.shares_prefixes:
        return budget // model.cache_bytes_per_token
    probe = ModelRunner(model, capacity=1)
    probe.run(ScheduledBatch(spans=[(SequenceState(Request([0], 1), tokens=[0], slots=[0]), 0)]))
    return budget // probe.store.bytes_per_slot
