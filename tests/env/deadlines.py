"""Lets a test time out one episode without depending on how fast the other episodes are."""

import asyncio

from ramet.env.workers import process


def start_deadlines_when(monkeypatch, condition):
    """Hold back the deadlines of each job until `condition(job, attempt)` is true.

    A job for which that never happens has no deadline. So a test can give a source a very short timeout, and have it
    apply only to the episode that hangs, from the moment at which it hangs.
    """
    run = process.WorkerProcess.run
    wait_for_end = process._wait_for_end
    job_by_attempt = {}

    def run_and_remember(worker, job, attempt, timeout):
        job_by_attempt[attempt] = job
        return run(worker, job, attempt, timeout)

    async def wait_for_condition_first(attempt, timeout):
        while not attempt.result.done() and not condition(job_by_attempt[attempt], attempt):
            await asyncio.wait([attempt.result], timeout=0.01)
        return await wait_for_end(attempt, timeout)

    monkeypatch.setattr(process.WorkerProcess, "run", run_and_remember)
    monkeypatch.setattr(process, "_wait_for_end", wait_for_condition_first)
