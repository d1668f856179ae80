"""The run directory and the console."""
