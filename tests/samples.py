"""Seeded random training samples that share prefixes, so that they pack into a forest."""

import numpy as np

from ramet.records import TARGET, Sample
from tests.tiny import VOCABULARY


def random_samples(seed, count=12, longest_branch=12, temperatures=(0.7, 1.0)):
    """Return RL samples with several roots, forks anywhere, duplicates, and samples that are prefixes of others."""
    rng = np.random.default_rng(seed)
    samples = []
    for _ in range(count):
        parent = []
        if samples and rng.random() < 0.85:
            parent = samples[rng.integers(len(samples))].token_ids
        prefix = parent if rng.random() < 0.3 else parent[: rng.integers(len(parent) + 1)]
        shortest_branch = max(0, 2 - len(prefix))
        branch = rng.integers(VOCABULARY, size=rng.integers(shortest_branch, longest_branch))
        tokens = np.concatenate([prefix, branch]).astype(np.int64)

        target_count = rng.integers(1, len(tokens))
        targets = np.zeros(target_count, TARGET)
        targets["index"] = np.sort(rng.choice(np.arange(1, len(tokens)), target_count, replace=False))
        targets["temperature"] = rng.choice(temperatures)
        targets["logprob"] = rng.uniform(-7, -5, target_count)
        targets["advantage"] = rng.normal()
        targets["rl_weight"] = rng.uniform(0.5, 2, target_count)
        samples.append(Sample(tokens, targets))
    return samples


def mixed_samples(seed, sampling_masks=False):
    """Return samples whose targets each belong to any of the loss's three parts, or to none.

    With `sampling_masks`, three samples in four also say which tokens `top_p` or `top_k` allowed at each target.
    """
    rng = np.random.default_rng(seed)
    samples = random_samples(seed)
    for number, sample in enumerate(samples):
        targets = sample.targets
        count = len(targets)
        for name in ("rl_weight", "ce_weight", "ref_kl_weight"):
            targets[name] = rng.uniform(0.5, 2, count) * (rng.random(count) < 0.5)
        targets["advantage"] *= rng.random(count) < 0.8
        targets["logprob"], targets["ref_logprob"] = rng.uniform(-8, -1, (2, count))
        if sampling_masks and number % 4:
            sample.sampling_mask = [_random_mask(rng, token) for token in sample.token_ids[targets["index"]]]
    return samples


def _random_mask(rng, sampled_token):
    other_tokens = rng.integers(VOCABULARY, size=rng.integers(30))
    return np.union1d(other_tokens, sampled_token).astype(np.int32)
