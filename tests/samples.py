"""Seeded random samples whose tokens form trees."""

import numpy as np

from ramet.records import TARGET, Sample
from tests.tiny import VOCABULARY


def random_samples(seed, count=12, longest_branch=12, temperatures=(0.7, 1.0)):
    """With forks anywhere, several roots, duplicates, and samples that are prefixes of others."""
    rng = np.random.default_rng(seed)
    samples = []
    for _ in range(count):
        parent = samples[rng.integers(len(samples))].token_ids if samples and rng.random() < 0.85 else []
        kept = parent if rng.random() < 0.3 else parent[: rng.integers(len(parent) + 1)]
        branch = rng.integers(VOCABULARY, size=rng.integers(max(0, 2 - len(kept)), longest_branch))
        tokens = np.concatenate([kept, branch]).astype(np.int64)
        indices = np.sort(rng.choice(np.arange(1, len(tokens)), rng.integers(1, len(tokens)), replace=False))
        targets = np.zeros(len(indices), TARGET)
        targets["index"], targets["temperature"] = indices, rng.choice(temperatures)
        targets["logprob"] = rng.uniform(-7, -5, len(indices))
        targets["advantage"], targets["rl_weight"] = rng.normal(), rng.uniform(0.5, 2, len(indices))
        samples.append(Sample(tokens, targets))
    return samples


def mixed_samples(seed, kept=False):
    """Each target is in any of the loss's three parts, or in none. With `kept`, most have a set of their own."""
    rng, samples = np.random.default_rng(seed), random_samples(seed)
    for number, sample in enumerate(samples):
        targets, count = sample.targets, len(sample.targets)
        for name in ("rl_weight", "ce_weight", "ref_kl_weight"):
            targets[name] = rng.uniform(0.5, 2, count) * (rng.random(count) < 0.5)
        targets["advantage"] *= rng.random(count) < 0.8
        targets["logprob"], targets["ref_logprob"] = rng.uniform(-8, -1, (2, count))
        if kept and number % 4:
            others = (rng.integers(VOCABULARY, size=rng.integers(30)) for _ in targets)
            tokens = sample.token_ids[targets["index"]]
            sample.sampling_mask = [
                np.union1d(ids, token).astype(np.int32) for ids, token in zip(others, tokens, strict=True)
            ]
    return samples
