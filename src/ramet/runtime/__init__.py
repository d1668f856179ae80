"""The session, which owns a model's weights wherever they are, and the parts that it is built from.

Start with `async_session.py`, which has the verbs that every recipe is written on. `session.py` offers the same verbs
to code that is not asynchronous. A session passes tensor work to a `ModelWorker` on each device (`worker.py`,
`worker_group.py`), and sampling to an engine, which `session_sampler.py` keeps supplied with the latest weights.
"""
