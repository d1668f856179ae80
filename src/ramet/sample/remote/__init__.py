"""Engines in other processes, ours or vLLM. Nothing here imports torch."""
