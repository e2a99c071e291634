import pytest
import torch

from surgery import (
    Specimen,
)
from tests.surgery.trials.builders import Net


@pytest.fixture
def specimen(tmp_path):
    torch.manual_seed(0)
    specimen = Specimen.create(tmp_path / "net", Net())
    yield specimen
    assert specimen.ledger.verify().ok
