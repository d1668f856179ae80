"""Reads and writes files for the rest of the package.

`text` reads users' text files, `durable` writes files and folders atomically, `hub` downloads a model's files,
`images` loads the images in messages, and `json_values` turns any Python value into JSON.
"""
