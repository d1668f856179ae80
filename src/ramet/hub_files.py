"""Files of a model on the Hugging Face hub."""

import time
from pathlib import Path
from typing import Any

QUIET_SECONDS = 3
"""A progress bar waits this long, so that files that are in the cache show none."""


def snapshot(name: str, **selection: Any) -> Path:
    """Their folder in the cache. The hub's client raises a dozen kinds of error, from several libraries."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    quiet_until = time.monotonic() + QUIET_SECONDS

    class LateBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": QUIET_SECONDS})

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            if time.monotonic() >= quiet_until:  # a new description would not wait
                super().refresh(*args, **kwargs)

    return Path(snapshot_download(name, tqdm_class=LateBar, **selection))
