"""The inference engine: it takes requests, and advances them together by one forward pass at each step.

The engine is synchronous, and is not thread-safe. `EmbeddedSampler` drives it from an event loop. It runs the same
model object that the trainer updates, so a weight update needs no copy, only a call to `Engine.publish`.
"""

import itertools
import resource
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import psutil
import torch

from ramet.errors import UserError
from ramet.model import packed_weights
from ramet.model.language_model import LanguageModel
from ramet.records import Request
from ramet.sample.config import EngineConfig
from ramet.sample.engine.model_runner import ModelRunner, SequentialModelRunner, measure_bytes_per_slot
from ramet.sample.engine.prefix_cache import PrefixCache
from ramet.sample.engine.sampler import SampledToken
from ramet.sample.engine.scheduler import CPU_SHARE, GPU_SHARE, Client, Scheduler, SequenceState
from ramet.system.host_memory import total_host_memory

CPU_CACHE_BYTES = 2**30
SPARE_ADDRESS_BYTES = 2**28
"""Under a limit on address space, the full default cache is used only if this much is left beside it."""
CPU_STEP_TOKENS = 1024
GPU_STEP_TOKENS = 8192
"""These two are the most tokens that one forward pass may run."""
MAX_RUNNING = 256
"""The most sequences that are in the batch at a time."""
MAX_RUNNING_SEQUENTIALLY = 8
"""The limit for a model that runs one sequence at a time. More would be no faster, and take more memory."""


class Engine:
    """Samples completions by continuous batching. Call `add` for each request, and `step` while it is `busy`."""

    def __init__(
        self,
        model: LanguageModel,
        config: EngineConfig,
        seq_len: int,
        decode: Callable[[list[int]], str],
        highest_token: int | None = None,
    ) -> None:
        """Set up an engine whose KV cache holds at least `seq_len` tokens.

        `decode` turns token ids into text, which is needed to find stop strings. `highest_token` is the tokenizer's
        largest id. If the embedding has a row for it, prompts are not searched for ids that the model lacks.
        """
        self.model = model
        self._decode = decode
        self._embedding_rows: int = model.hf_model.get_input_embeddings().num_embeddings
        self._embeds_every_token = highest_token is not None and highest_token < self._embedding_rows
        capacity = _cache_capacity(model, config, seq_len)
        self.scheduler = _build_scheduler(model, capacity)
        self._runner = ModelRunner(model, capacity) if model.shares_prefixes else SequentialModelRunner(model)
        self._private_salts = itertools.count()
        self.version: int | None = None
        """The version of the weights. It stays None for a frozen model, which is never published."""
        self.computed_tokens = 0
        self.sampled_tokens = 0

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request, client: Client | None = None, targets: Sequence[int] = ()) -> SequenceState:
        """Queue a request, and return the sequence in which its completion will grow.

        See `SequenceState` for the meaning of `client` and `targets`.
        """
        self._check_request(request)
        # The cache holds no logits, so a prompt that is scored must run even where another sequence has run it.
        if self.model.shares_prefixes and not targets:
            salt = f"shared {request.cache_salt}"
        else:
            salt = f"private {next(self._private_salts)}"
        seq = SequenceState(request, list(request.prompt_ids), salt=salt, client=client, targets=list(targets))
        self.scheduler.waiting.append(seq)
        return seq

    def step(self) -> list[SequenceState]:
        """Run one forward pass, and return the sequences that it finished."""
        batch = self.scheduler.schedule()
        tokens = self._runner.run(batch)
        self.computed_tokens += batch.token_count
        for seq, token in zip(batch.to_sample, tokens, strict=True):
            self._append_token(seq, token)
        finished = [seq for seq in batch.to_sample if seq.is_finished]
        for seq in finished:
            self._finish(seq)
        return finished

    def publish(self, version: int) -> None:
        """Record that the model's weights are now `version`, and hide the cache's older entries from new requests.

        Sequences in flight go on with the keys and values that they already have.
        """
        if version != self.version:
            packed_weights.drop_trained(self.model)
        packed_weights.build_missing(self.model)
        self.scheduler.cache.start_version()
        self.version = version

    def _check_request(self, request: Request) -> None:
        length = len(request.prompt_ids) + request.max_tokens
        capacity = self.scheduler.cache.capacity
        if not request.prompt_ids or request.max_tokens < 1 or length > capacity:
            raise ValueError(f"A request needs a prompt, a token to sample, and at most {capacity} tokens in all.")
        if not 0 < request.top_p <= 1 or (request.top_k is not None and request.top_k < 1):
            raise ValueError("A request's top_p must be above 0 and at most 1, and its top_k at least 1 or None.")
        if self._embeds_every_token:
            return
        highest = max(request.prompt_ids)
        if highest >= self._embedding_rows:
            raise UserError(
                f"A prompt has the token {self._decode([highest])!r} (id {highest}), and the model's embedding has "
                f"only {self._embedding_rows} rows. Remove that token from the prompt, or resize the embedding."
            )

    def _append_token(self, seq: SequenceState, sampled: SampledToken) -> None:
        """Add a sampled token to the sequence and its completion, and note whether it stops the completion."""
        completion = seq.completion
        self.sampled_tokens += 1
        seq.tokens.append(sampled.token)
        completion.token_ids.append(sampled.token)
        completion.logprobs.append(sampled.logprob)
        if sampled.top_logprobs:
            completion.top_logprobs.append(sampled.top_logprobs)
        if sampled.sampling_mask is not None and seq.request.return_sampling_mask:
            if completion.sampling_mask is None:
                completion.sampling_mask = []
            completion.sampling_mask.append(sampled.sampling_mask)
        if self.version is not None and completion.versions[-1:] != [self.version]:
            completion.versions.append(self.version)
            seq.version_starts.append(len(completion.token_ids) - 1)
        if sampled.token in seq.request.stop_ids or self._wrote_stop_string(seq):
            completion.finish_reason = "stop"

    def _wrote_stop_string(self, seq: SequenceState) -> bool:
        stops = seq.request.stop
        if not stops:
            return False
        # Every token holds at least one byte. One more token is decoded, since a decoder may drop a leading space.
        tail_length = max(len(stop.encode()) for stop in stops) + 1
        tail = self._decode(seq.completion.token_ids[-tail_length:])
        return any(stop in tail for stop in stops)

    def _finish(self, seq: SequenceState) -> None:
        self.scheduler.remove(seq)
        seq.model_state = None
        seq.completion.routes = np.stack(seq.routes) if seq.routes else None


def default_cache_bytes(device: torch.device) -> int:
    """Return the size of the KV cache when `kv_cache_tokens` is "auto"."""
    if device.type != "cpu":
        return torch.cuda.get_device_properties(device).total_memory // 5
    # Under `ulimit -v`, the whole cache counts from the first step, however little of it is used.
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    bytes_left = limit - psutil.Process().memory_info().vms
    if limit == resource.RLIM_INFINITY or bytes_left >= CPU_CACHE_BYTES + SPARE_ADDRESS_BYTES:
        return CPU_CACHE_BYTES
    return max(0, bytes_left) // 2


def _cache_capacity(model: LanguageModel, config: EngineConfig, seq_len: int) -> int:
    """Return the number of tokens that the KV cache is to hold."""
    if config.kv_cache_tokens == "auto":
        budget = default_cache_bytes(model.device)
        bytes_per_slot = measure_bytes_per_slot(model) if model.shares_prefixes else model.cache_bytes_per_token
        return max(seq_len, budget // bytes_per_slot)
    # A model that shares no prefixes holds only what its running sequences need.
    if model.shares_prefixes:
        _check_cache_fits_in_memory(model, config.kv_cache_tokens)
    return config.kv_cache_tokens


def _check_cache_fits_in_memory(model: LanguageModel, capacity: int) -> None:
    """Refuse a cache that is larger than memory. Nothing is evicted until it is full, so all of it gets used."""
    device = model.device
    memory = total_host_memory() if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory
    size = capacity * model.cache_bytes_per_token
    if size > memory:
        raise UserError(
            f"inference.kv_cache_tokens ({capacity:,}) needs {size / 1e9:.1f} GB for this model, and the device has "
            f'{memory / 1e9:.1f} GB. Lower it, or set it to "auto".'
        )


def _build_scheduler(model: LanguageModel, capacity: int) -> Scheduler:
    on_cpu = model.device.type == "cpu"
    step_tokens = CPU_STEP_TOKENS if on_cpu else GPU_STEP_TOKENS
    share = CPU_SHARE if on_cpu else GPU_SHARE
    if model.shares_prefixes:
        return Scheduler(PrefixCache(capacity), step_tokens, MAX_RUNNING, share)
    # Each sequence has a forward pass of its own and its prompt runs whole, so only their number can be limited.
    share = replace(share, max_sequences=1, max_tokens=step_tokens, min_tokens=step_tokens)
    return Scheduler(PrefixCache(capacity), step_tokens, MAX_RUNNING_SEQUENTIALLY, share)
