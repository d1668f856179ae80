"""The HTTP building blocks that ramet's clients and servers share.

`client` sends requests, with the settings and secrets of `config`. `serving` runs an app on a socket from `addresses`,
and `bodies` reads and writes JSON without blocking other requests. `openai_format` has OpenAI's chat format, for both
`ramet serve` and the gateway, which is the local endpoint through which an environment's agent calls the model.
"""
