"""Where spectune keeps its state."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    named = os.environ.get("SPECTUNE_HOME")
    return Path(os.path.expanduser(named)).absolute() if named else platformdirs.user_data_path("spectune")
