"""Where spectune keeps its state."""

import os
from pathlib import Path

import platformdirs

from tuner.errors import SpectuneError


def home() -> Path:
    named = os.environ.get("SPECTUNE_HOME")
    return Path(os.path.expanduser(named)).absolute() if named else platformdirs.user_data_path("spectune")


def empty_folder() -> Path:
    """The working folder of a submitted study's engine. In any other, a hub id could name a local folder."""
    folder = home() / "empty"
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o500, exist_ok=True)
    except OSError as error:
        raise SpectuneError(f"cannot make {folder} ({error.strerror}); check SPECTUNE_HOME") from None
    return folder
