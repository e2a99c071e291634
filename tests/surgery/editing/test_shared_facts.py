"""A collaborator who has the facts' text continues another user's edits."""

import pytest

import ledger
import surgery
from tests.ledger.helpers import switch_user
from tests.surgery.tracked_models import ADA, MARIE, QUICK_OPTIONS, has_stock_continuation, open_warm_model


def list_installed(tracked_model):
    return [entry.fact for entry in tracked_model.facts() if entry.holds]


def test_collaborator_lists_preserves_and_retracts_facts(tmp_path):
    ours, remote = open_warm_model(tmp_path / "ours"), tmp_path / "remote"
    ours.edit(ADA, **QUICK_OPTIONS)
    ours.ledger.push(remote, facts=True)
    with switch_user(tmp_path / "home"):
        ledger.Keyring().trust(ours.record.key)
        clone = ledger.clone(remote, tmp_path / "theirs")
        theirs = surgery.open(clone.folder)
        with pytest.raises(ledger.IntegrityError, match="--facts"):
            theirs.facts()
        clone.pull(remote, facts=True)
        theirs.edit(MARIE, **QUICK_OPTIONS)
        assert list_installed(theirs) == [ADA, MARIE]
        theirs.retract(ADA.prompt, **QUICK_OPTIONS)
        assert list_installed(theirs) == [MARIE] and has_stock_continuation(clone.folder, ADA.prompt, " London")
        clone.push(remote, facts=True)
    ledger.Keyring().trust(theirs.record.key)
    ours.ledger.pull(remote, facts=True)
    assert list_installed(ours) == [MARIE]
