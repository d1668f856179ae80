"""Everything that a run reports: its metrics and episodes, its log, the console, and services such as W&B.

Start with `monitor.Monitor`, the one object through which a run reports. It feeds `console`, `sinks` (W&B and
TensorBoard) and `heartbeat`, and keeps a `status` of what the run is doing. `scores` and `intervals` turn episodes into
an evaluation's results, and `formatting` turns those into text. The dashboard and `ramet compare` use these three too.
"""
