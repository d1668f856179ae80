"""Moving new weights from the trainer to inference engines in other processes.

An update travels either as files in a folder that the engines can read, or by a collective broadcast (`broadcast.py`).
`sender.py` is the trainer's side of both, and `receiver.py` is the side of ramet's own engine. `ramet.runtime` decides
when an update is sent, and tells the engines to take it.
"""
