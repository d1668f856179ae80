"""Environments, and the worker processes that run them."""
