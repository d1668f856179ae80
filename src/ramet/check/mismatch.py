"""The check "sampler against trainer" of `ramet check`.

RL is only correct if the sampler and the trainer give each sampled token the same probability. This check measures the
KL divergence between the two, which runs log as `mismatch_kl`. It measures again after changing the weights, to find
out whether the sampler follows a weight update.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ramet.algorithms.base import completion_sample
from ramet.check.numerics import TOLERANCES, perturb_weights
from ramet.check.report import Finding, judged, skipped
from ramet.model.language_model import LanguageModel
from ramet.records import Request, Sample
from ramet.runtime.async_session import AsyncSession
from ramet.system.concurrency import gather_or_cancel

CHECK_NAME = "sampler against trainer"
REPLY_TOKENS = 16
MAX_SHARE_OF_MISSED_UPDATE = 0.1
"""The mismatch after an update may be this fraction of the mismatch that missing the update would cause."""
ROUNDING_SPREAD = 5
"""By chance, the mismatch from rounding may be this many times larger on one set of replies than on another."""


async def check_sampler(session: AsyncSession, model: LanguageModel, requests: Sequence[Request]) -> Finding:
    """Compare the sampler with the trainer before and after `perturb_weights`. The weights stay perturbed."""
    old_replies = await _sample_replies(session, requests)
    mismatch_before = await _mismatch_kl(session, old_replies)
    assert session.device
    async with session.changing_weights():
        await session.device.run(perturb_weights, model)
    is_moe = bool(model.routing.layers)
    if is_moe and model.routing.force_balanced:
        return skipped(CHECK_NAME, "with force_balanced_routing, a token's experts depend on its place in the batch")
    mismatch_after = await _mismatch_kl(session, await _sample_replies(session, requests))
    # A sampler that missed the update would still give the old replies their old probabilities.
    mismatch_if_missed = await _mismatch_kl(session, old_replies)

    tolerances = TOLERANCES[model.compute_dtype]
    routes_may_differ = is_moe and not model.routing.records_routes
    limit = tolerances.mismatch_kl_without_replay if routes_may_differ else tolerances.mismatch_kl
    # In 16 bits, that limit is wide enough to hide a missed update, so the second figure gets a tighter one.
    tighter_limit = max(ROUNDING_SPREAD * mismatch_before, MAX_SHARE_OF_MISSED_UPDATE * mismatch_if_missed)
    limit_after = min(limit, tighter_limit)

    detail = (
        f"mismatch_kl {mismatch_before:.1e} (at most {limit:.0e}), "
        f"and {mismatch_after:.1e} (at most {limit_after:.0e}) after an update\n"
        f"A missed {'adapter' if model.adapter else 'weight'} update would give a mismatch of about "
        f"{mismatch_if_missed:.2g}."
    )
    if mismatch_before <= limit:
        advice = "The sampler misses weight updates, so RL would train on replies from old weights. Please report this."
    elif routes_may_differ:
        advice = "The sampler and the trainer may choose different experts. Set trainer.model.router_replay = true."
    else:
        advice = (
            "The sampler and the trainer compute this model differently, so RL would follow a biased gradient. "
            "Please report this."
        )
    return judged(CHECK_NAME, mismatch_before <= limit and mismatch_after <= limit_after, detail, advice)


async def _sample_replies(session: AsyncSession, requests: Sequence[Request]) -> list[Sample]:
    """Sample a short reply to each request, and return the replies with the sampler's log-probabilities."""

    async def sample(request: Request) -> Sample:
        short_request = replace(request, max_tokens=min(request.max_tokens, REPLY_TOKENS))
        return completion_sample(request, await session.sampler.sample(short_request))

    return await gather_or_cancel(sample(request) for request in requests)


async def _mismatch_kl(session: AsyncSession, samples: list[Sample]) -> float:
    """Estimate the KL divergence as the mean of `r - 1 - log r`, where r is the ratio of the two probabilities."""
    sampler_logprobs = np.concatenate([sample.targets["logprob"] for sample in samples])
    trainer_logprobs = np.concatenate(await session.score(samples)).astype(np.float64)
    log_ratios = trainer_logprobs - sampler_logprobs
    return float((np.expm1(log_ratios) - log_ratios).mean())
