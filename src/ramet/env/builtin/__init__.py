"""Environments that need no code. Each module is imported only by the workers that run it."""
