import pytest

from tests.stored import Stored
from tests.support import Workspace, ngram


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """Three tokens in a step that takes 1.5 times as long: twice as fast."""
    workspace = Workspace(tmp_path_factory.mktemp("tuned"))
    Stored(workspace.database, name="on").add(ngram(4), 0.015, 3).finish()
    Stored(workspace.database, name="off").add(ngram(4), 0.015, 1).finish("leave_off")
    return workspace
