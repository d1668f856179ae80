"""Sampler against trainer: both must give a sampled token the same probability, before an update and after it."""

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

NAME = "sampler against trainer"
REPLY_TOKENS = 16
MAX_SHARE_OF_MOVE = 0.1
ROUNDING_SPREAD = 5
"""By chance, rounding may show this many times larger on one set of replies than on another."""


async def check_sampler(session: AsyncSession, model: LanguageModel, requests: Sequence[Request]) -> Finding:
    """It nudges the weights, as a step would."""
    old_replies = await _sample(session, requests)
    before = await _mismatch_kl(session, old_replies)
    assert session.device
    async with session.changing_weights():
        await session.device.run(perturb_weights, model)
    if model.routing.force_balanced and model.routing.layers:
        return skipped(NAME, "with force_balanced_routing, a token's experts depend on its place in the batch")
    after = await _mismatch_kl(session, await _sample(session, requests))

    tolerances, free_routes = TOLERANCES[model.compute_dtype], model.routing.layers and not model.routing.records_routes
    limit = tolerances.mismatch_kl_with_free_routes if free_routes else tolerances.mismatch_kl
    # In 16 bits the limit is wide enough to hide a missed update, so what is left must also be small beside the move.
    move = await _mismatch_kl(session, old_replies)
    limit_after = min(limit, max(ROUNDING_SPREAD * before, MAX_SHARE_OF_MOVE * move))
    detail = (
        f"mismatch_kl {before:.1e} (at most {limit:.0e}), and {after:.1e} (at most {limit_after:.0e}) after a move\n"
        f"The move, of the {'adapter' if model.adapter else 'weights'}, would show as about {move:.1e} if missed."
    )
    if before <= limit:
        advice = "The sampler does not follow an update, so RL would train on old weights' replies. Please report this."
    elif free_routes:
        advice = "The two may be choosing different experts. Set trainer.model.router_replay = true."
    else:
        advice = "The two compute this model differently, so RL would follow a biased gradient. Please report this."
    return judged(NAME, before <= limit and after <= limit_after, detail, advice)


async def _sample(session: AsyncSession, requests: Sequence[Request]) -> list[Sample]:
    async def sample(request: Request) -> Sample:
        completion = await session.sampler.sample(replace(request, max_tokens=min(request.max_tokens, REPLY_TOKENS)))
        return completion_sample(request, completion)

    return await gather_or_cancel(map(sample, requests))


async def _mismatch_kl(session: AsyncSession, samples: list[Sample]) -> float:
    sampled = np.concatenate([sample.targets["logprob"] for sample in samples])
    log_ratios = np.concatenate(await session.score(samples)).astype(np.float64) - sampled
    return float((np.expm1(log_ratios) - log_ratios).mean())
