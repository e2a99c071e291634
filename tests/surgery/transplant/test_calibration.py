import pytest
import torch

import ledger
import surgery
from surgery.transplant import calibration
from surgery.transplant.steps.copying import CopyTensors
from tests import tiny
from tests.surgery.transplant.helpers import UP


@pytest.mark.parametrize(
    ("model_type", "is_tied"), [("llama", True), ("gpt2", True), ("qwen2", False), ("mixtral", False)]
)
def test_calibration_is_exact(tmp_path, model_type, is_tied):
    directory = tiny.save_checkpoint(tmp_path / "model", model_type, dtype=torch.bfloat16, shard="100KB")
    result = surgery.calibrate(directory)
    assert result.tensors == result.certified == len(ledger.Donor(directory).tensor_specs) == result.names - is_tied
    assert (result.already_equal, result.kl, result.max_logit_error, result.top1_agreement) == (0, 0, 0, 1)


def test_target_that_already_equals_the_donor_is_refused(originals, monkeypatch):
    monkeypatch.setattr(calibration, "_write_placeholder_model", lambda draft, target: tiny.save_checkpoint(target))
    with pytest.raises(ledger.Refused, match=r"38 .* 0 .* 38"):
        surgery.calibrate(originals[0])


def test_certified_bytes_under_the_wrong_name_are_refused(originals, monkeypatch):
    apply_copy = CopyTensors.apply

    def apply_misdirected_copy(step, context):
        apply_copy(step, context)
        context.draft.tensors[UP.replace(".1.", ".0.")] = context.draft.tensors[UP]

    monkeypatch.setattr(CopyTensors, "apply", apply_misdirected_copy)
    with pytest.raises(ledger.Refused, match="kl < 1e-06"):
        surgery.calibrate(originals[0])
