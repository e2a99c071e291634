import pytest

import ledger
from tests.ledger.helpers import run_command


def test_relative_revisions_count_records_back(edited):
    edited.tag("v1", 2)
    expected = {"HEAD": 4, "HEAD~0": 4, "HEAD~": 3, "HEAD^": 3, "HEAD~2": 2, "HEAD^^~2": 0, "v1~1": 1, "3~1": 2}
    assert {text: edited.record(text).number for text in expected} == expected
    assert edited.diff("HEAD~3", "HEAD~1") == edited.diff(1, 3)
    assert run_command("rollback", edited.folder, "--to", "HEAD~2").code == 0 and edited.head.details["to"] == 2


@pytest.mark.parametrize(
    "text", ["HEAD~4", "HEAD~-1", "~1", "HEAD^2", "absent~1", "HEAD~" + "9" * 5000], ids=lambda t: t[:9]
)
def test_invalid_relative_revision_is_refused(edited, text):
    with pytest.raises(ledger.UsageError):
        edited.record(text)


def test_head_is_not_a_valid_tag_name(edited):
    with pytest.raises(ledger.UsageError, match="HEAD"):
        edited.tag("HEAD")
