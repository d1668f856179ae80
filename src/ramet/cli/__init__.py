"""The `ramet` command. `main.py` is its entry point, and the other modules are subcommands that write no run."""
