"""The ledger's tests that import torch. Those in tests/ledger fork often, which is slow once torch is loaded."""

from tests.ledger.conftest import directory, home, repository

__all__ = ["directory", "home", "repository"]
