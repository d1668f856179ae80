"""Sampling: the embedded engine, its HTTP server, and the clients of engines in other processes."""
