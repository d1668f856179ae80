"""What a session's verbs take and return: examples, sampled replies and losses. This module does not import torch.

Users build `Example`s, which have one weight for each token. The trainer works on `Sample`s, which list only the
trained tokens. `to_samples` checks a batch, and turns the first form into the second.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from ramet.config.loader import load_dict
from ramet.errors import UserError
from ramet.options import Options
from ramet.records import Completion, Ints, Request, Sample, targets_at
from ramet.rollouts import FinishReason
from ramet.train.config import CustomLossConfig, IPOConfig, LossConfig
from ramet.train.loss_parts import LossSpec, count_members


@dataclass(frozen=True)
class Example:
    """A sequence of tokens to score or to train on.

    The default loss is the sum of `-weight * log p(token)`. Weights of 1 therefore give supervised learning, and
    advantages give the policy gradient. A token with a weight of 0 is only context.
    """

    token_ids: Sequence[int]
    weights: Sequence[float]
    """One for each token. The first must be 0, because nothing comes before that token to predict it."""
    temperature: float = 1.0
    """The logits are divided by this. To train on a reply, use the temperature that it was sampled at."""
    reply: "SampledReply | None" = field(default=None, kw_only=True, repr=False)
    """The reply that the tokens end with. `SampledReply.as_example` sets this."""


@dataclass(frozen=True)
class SampledReply:
    """One reply from `Session.sample`."""

    text: str
    """The decoded reply, without the end token or the stop string."""
    token_ids: list[int]
    """The sampled tokens, with the end token if the model wrote one."""
    logprobs: list[float]
    """The log-probability of each token, in the distribution that it was sampled from."""
    finish_reason: FinishReason
    """`stop` if the model ended the reply, `length` if `max_tokens` did, and `context` if `seq_len` did."""
    request: Request = field(repr=False, compare=False)
    completion: Completion = field(repr=False, compare=False)

    @property
    def prompt_ids(self) -> list[int]:
        return self.request.prompt_ids

    def as_example(self, advantage: float | Sequence[float] = 1.0) -> Example:
        """Return the prompt and this reply as an example. `advantage` is the weight of all its tokens, or of each.

        The example remembers how the reply was sampled: the temperature, the sampler's log-probabilities, the tokens
        that top-p and top-k allowed, and any replayed experts. The trainer then scores the same distribution.
        """
        is_truncated = self.request.top_p < 1 or self.request.top_k is not None
        if is_truncated and self.request.temperature > 0 and self.completion.sampling_mask is None:
            raise UserError(
                "This reply was sampled with top_p or top_k, and the engine did not say which tokens they allowed. "
                "To train on such replies, set return_sampling_masks = true in the session's config."
            )
        advantages = np.asarray(advantage, np.float64)
        if advantages.shape not in ((), (len(self.token_ids),)):
            raise UserError(f"The reply has {len(self.token_ids)} tokens, and {advantages.size} advantages were given.")
        weights = [0.0] * len(self.prompt_ids) + np.broadcast_to(advantages, len(self.token_ids)).tolist()
        return Example(self.prompt_ids + self.token_ids, weights, self.request.temperature, reply=self)


Batch = Iterable[Example | Sample]
"""ramet's own algorithms and data loaders give `Sample`s, which a session takes as they are."""
SequenceLoss = Callable[[list[Any]], Any]
"""A function from one tensor of log-probabilities for each example to a scalar tensor."""


class _LossTable(Options):
    loss: LossConfig = Field(default_factory=IPOConfig, discriminator="type")


class TokenLoss:
    """One of ramet's RL losses, such as PPO's, for `Session.forward_backward`. It takes one pass over the model.

    It is a sum over the trained tokens, with each token's weight as its advantage.
    """

    def __init__(self, config: Mapping[str, Any] | LossConfig | None = None) -> None:
        """`config` has the keys of `[trainer.loss]`, as in `{"type": "ppo", "ratio_high": 1.28}`."""
        if not isinstance(config, Options):
            config = load_dict(_LossTable, {"loss": config or {}}).loss
        if isinstance(config, CustomLossConfig):
            config.load_function()  # A mistake in it is reported now, and not in the middle of a pass.
        self.spec = LossSpec(config)

    def averaged_over(self, batch: Batch) -> Self:
        """Return this loss as a mean over the trained tokens of `batch`.

        To split a step over several calls, average over the whole step, and pass the result to each call.
        """
        averaged = type(self)(self.spec.rl)
        averaged.spec = replace(self.spec, divisors=count_members(to_samples(batch)))
        return averaged


def to_samples(
    batch: Batch, vocabulary_size: int | None = None, max_length: int | None = None, needs_replies: bool = False
) -> list[Sample]:
    """Check each example of a batch against the model's limits, and return it in the trainer's form."""
    if isinstance(batch, Example | Sample) or not isinstance(batch, Iterable):
        raise UserError(f"A batch must be a list of ramet.Example, not {type(batch).__name__}.")
    samples = []
    for index, example in enumerate(batch):
        if isinstance(example, Sample):
            samples.append(example)
        elif not isinstance(example, Example):
            raise UserError(f"Item {index} of the batch must be a ramet.Example, not {type(example).__name__}.")
        elif needs_replies and example.reply is None:
            raise UserError(
                f"Example {index} lacks the sampler's log-probabilities, which a TokenLoss needs. "
                "Make it with reply.as_example(advantage)."
            )
        else:
            samples.append(_to_sample(example, f"Example {index}", vocabulary_size, max_length))
    return samples


def with_token_weights(samples: Sequence[Sample], weights: Sequence[ArrayLike]) -> list[Sample]:
    """Return the same samples with new weights for the default loss, given as an array for each sample's targets."""
    reweighted = []
    for sample, sample_weights in zip(samples, weights, strict=True):
        targets = sample.targets.copy()
        targets["advantage"] = sample_weights
        targets["rl_weight"] = 1
        targets["ce_weight"] = 0
        targets["ref_kl_weight"] = 0
        reweighted.append(replace(sample, targets=targets))
    return reweighted


def token_array(token_ids: object, name: str, vocabulary_size: int | None) -> Ints:
    """Return a list, an array or a tensor of token ids as an array. `name` says in an error whose they are."""
    array = _flat_array(token_ids)
    if array is None or not np.issubdtype(array.dtype, np.integer) or not len(array):
        hint = " Use session.render or session.tokenizer to turn text into ids." if isinstance(token_ids, str) else ""
        raise UserError(f"{name} must have a flat list of token ids, with at least one in it.{hint}")
    is_unknown = (array < 0) | (array >= (vocabulary_size or math.inf))
    if is_unknown.any():
        known = f" The model has the ids 0 to {vocabulary_size - 1}." if vocabulary_size else ""
        raise UserError(f"{name} has the token id {array[is_unknown][0]}, which does not exist.{known}")
    return array.astype(np.int64)


def _to_sample(example: Example, name: str, vocabulary_size: int | None, max_length: int | None) -> Sample:
    tokens = token_array(example.token_ids, name, vocabulary_size)
    if max_length and len(tokens) > max_length:
        raise UserError(f"{name} has {len(tokens)} tokens, and the model takes at most {max_length}.")
    weights = _weight_array(example.weights, name, len(tokens))
    if not isinstance(example.temperature, numbers.Real) or not 0 <= float(example.temperature) < math.inf:
        raise UserError(f"{name} must have a temperature of 0 or more, not {example.temperature!r}.")

    indices = np.flatnonzero(weights)
    targets = targets_at(
        indices, temperature=example.temperature, advantage=weights[indices], rl_weight=1, logprob=np.nan
    )
    if example.reply is None:
        return Sample(tokens, targets)

    completion = example.reply.completion
    reply_indices = indices - len(example.reply.prompt_ids)
    if tokens.tolist() != example.reply.prompt_ids + completion.token_ids or (reply_indices < 0).any():
        raise UserError(f"{name} must consist of its reply's prompt and tokens, with weights on the reply alone.")
    targets["logprob"] = np.array(completion.logprobs)[reply_indices]
    masks = None
    if completion.sampling_mask is not None:
        masks = [completion.sampling_mask[index] for index in reply_indices]
    return Sample(tokens, targets, masks, completion.routes)


def _weight_array(weights: object, name: str, length: int) -> NDArray[np.float64]:
    array = _flat_array(weights)
    if array is None or array.dtype.kind not in "biuf":
        raise UserError(f"{name} must have a flat list of numbers as its weights.")
    if len(array) != length:
        raise UserError(f"{name} has {length} tokens and {len(array)} weights. Give one weight for each token.")
    if not np.isfinite(array).all():
        raise UserError(f"{name} has a weight that is not finite. Check for a division by a standard deviation of 0.")
    if array[0] != 0:
        raise UserError(f"{name} has a weight on its first token, which nothing predicts. Set that weight to 0.")
    return array.astype(np.float64)


def _flat_array(values: Any) -> NDArray[Any] | None:
    """Return the values as an array of one dimension, or None if they do not form one."""
    try:
        array = np.asarray(values.tolist() if hasattr(values, "tolist") else values)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.ndim == 1 else None
