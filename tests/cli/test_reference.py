from tests.reference import reference
from tests.support import ROOT


def test_the_reference_is_current():
    assert (ROOT / "docs" / "reference.md").read_text() == reference(), "run `make docs`"
