import pytest

from ovdeploy.errors import gist


@pytest.mark.parametrize(
    ("ending", "wanted"), [("", "Check 'rank == 4' failed"), ("\nThe rank must be 4.", "The rank must be 4")]
)
def test_a_failed_check_is_named_only_where_it_has_no_message(ending, wanted):
    assert gist(RuntimeError(f"Exception from core.cpp:117:\nCheck 'rank == 4' failed at op.cpp:71{ending}")) == wanted
