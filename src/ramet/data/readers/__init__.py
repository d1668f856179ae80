"""Reads each file format, for `ramet.data.load`.

Every `*_files` module streams one kind of file as pairs of a line number and a row. `hub_datasets` wraps the `datasets`
library. The modules that need a heavy library (Arrow, openpyxl, `datasets`) are imported only when they are used.
"""
