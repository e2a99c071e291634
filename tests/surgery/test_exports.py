"""Exports are imported on first use, so one that leads nowhere shows only when it is asked for."""

import pytest

import ledger
import scanner
import surgery


@pytest.mark.parametrize("package", [ledger, surgery, scanner], ids=lambda package: package.__name__)
def test_every_export_can_be_imported(package):
    assert [name for name in package.__all__ if not hasattr(package, name)] == []
