"""The one model definition that serves both training and sampling.

The model is an unmodified Hugging Face `transformers` model. This package adds what training on shared prefixes needs:
an attention function (`attention/`), an output head that works in chunks (`head.py`), mixtures of experts (`moe.py`),
images (`vision.py`), LoRA (`lora/`) and sharding over ranks (`parallel/`, `fsdp.py`). `cpu/` and `cuda/` hold the
kernels for each kind of device, and `hf/` loads, verifies and exports models.

Start reading at `language_model.py`.
"""
