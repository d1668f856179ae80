"""LoRA: training small low-rank matrices beside the frozen weights of a model.

`ramet.model.adapter` defines what an adapter holds. Here, `targets` turns the `lora` config table into that
description, `inject` installs it in a model, and `layers` has the forward passes. peft's file format is read and
written by `ramet.model.hf.peft_format`.
"""
