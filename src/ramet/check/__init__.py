"""`ramet check`: trying a config's model, and its environments or data, on one small batch before a long run.

`command` is the entry point, and `suite` runs the checks in order. Each check returns findings, which `report` prints.
"""
