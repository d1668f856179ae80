"""The stock transformers model, with our attention function and output head."""
