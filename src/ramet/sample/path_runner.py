"""Running a plan through a model that cannot share prefixes: a request at a time, each on a stock cache of its own."""

import torch
from torch import Tensor

from ramet.model.attention import OnePath
from ramet.model.language_model import LanguageModel
from ramet.sample.draw import Drawn, draw
from ramet.sample.runner import sight_of_jobs
from ramet.sample.scheduler import Job, Plan


class PathRunner:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Drawn]:
        """A prompt runs whole, once it has all its slots: stock caches are made to go on by one token only."""
        self._model.routing.forced = None
        return draw(torch.cat([self._logits(job) for job in plan.sampling]), plan.sampling) if plan.sampling else []

    def _logits(self, job: Job) -> Tensor:
        model, path = self._model, job.state or OnePath(remembers=True)
        job.state, start = path, path.length
        tokens = torch.tensor(job.tokens[start:], device=model.device)
        positions = torch.arange(start, len(job.tokens), device=model.device)
        sight = sight_of_jobs([(job, start, len(job.tokens))])
        logits = model(tokens, positions, path, lambda head, hidden: head.logits(hidden[-1:]), sight)
        if model.routing.recorded:
            job.routes.extend(model.routing.recording()[len(job.routes) - start :])
        return logits
