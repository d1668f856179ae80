"""Lets `python -m ramet` do what the `ramet` command does."""

from ramet.cli.main import main

if __name__ == "__main__":
    main()
