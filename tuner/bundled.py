"""Find the folders that ship with spectune."""

from pathlib import Path
from typing import Literal


def bundled(folder: Literal["search_spaces", "traces", "ui"]) -> Path:
    """A wheel carries these inside the package; a checkout has them beside it."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
