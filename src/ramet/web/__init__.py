"""The HTTP building blocks that ramet's clients and servers share.

`client` sends requests, with the settings and secrets of `config`. `serving` runs an app on a socket from `addresses`,
and `bodies` reads and writes JSON without blocking other requests. `openai_format` has OpenAI's chat format, which both
`ramet serve` and the episodes' gateway speak.
"""
