"""Turns chat messages into tokens with the model's own chat template, and sampled tokens back into messages.

Start at `renderer`, whose `Renderer` is what the other packages use. There is no code for any one model:
`template_traits` learns how a template behaves by rendering a few made-up conversations. From there, `prompts` builds
prompts for sampling, `reply_parser` reads what the model wrote, and `training` builds the sequences of SFT.
"""
