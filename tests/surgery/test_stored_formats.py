"""Names that are hashed into signed trial declarations, or stored as keys. The expected values are release 0.1.0's.

A failure here means that users' stored data would stop matching. Change the code, not the expected value.
Only an edit's gate and its cached `Moments` differ from that release: other limits are another declaration, and the
cache has a version.
"""

import dataclasses
import functools

import pytest
import torch

import surgery
from scanner import Probe
from scanner import Settings as ScanSettings
from scanner.instruments.census import CensusRow
from scanner.instruments.severance import SeveranceRow
from scanner.instruments.turnover import TurnoverRow
from scanner.neurons.verdicts import Findings, Verdict
from surgery import Control, Fact, Metric, Training
from surgery.data.digests import compute_digest
from surgery.data.templates import Templates
from surgery.editing.statistics.moments import Moments
from surgery.grafts.alignment import LayerAlignment
from surgery.models.graft_storage import GraftDescription
from surgery.parity.results import CacheSize, Check, Timing
from surgery.transplant.assembler import Entry
from tests import tiny

WINDOWS = torch.arange(2, 34).view(4, 8)
FACT, CONTROL = Fact("The {} is in", "Eiffel Tower", "Rome", ["A {} fica em"]), Control("2 + 2 =", "4")
SCHEDULE = surgery.Schedule(
    surgery.BeforeLoss(0, surgery.SetLossScale("loss", 0.5)),
    surgery.AfterBackward(1, surgery.ScaleGradients("*", 2.0)),
    surgery.AfterStep(2, surgery.SetLearningRate(0.1)),
)
EDIT = surgery.EditFacts([FACT], controls=[CONTROL], method="rome", seed=3)
ABLATION = surgery.AblateNeurons([(1, 17), (2, 40)])
RECIPE = surgery.RunRecipe({"steps": [{"op": "permute", "layers": 1, "seed": 0}]})
GRAFT = surgery.Graft([1], width=8)
ANSWERS = Metric.answers(tiny.build_tokenizer(), [FACT, CONTROL])

# The first 16 hexadecimal digits of each value's digest.
SIGNED_VALUES = {
    "23703e7a228ed2e4": FACT,
    "780d3c75c8edfe6a": CONTROL,
    "b218031c69c2e8aa": surgery.Settings(method="memit", tokens=32768),
    "773da6aa48a82c6a": surgery.Gate(),
    "90b3e750bec238a2": Templates(("a {}",), ("b {}",), ("{} c",), ("{}'s",), ("{} d",)),
    "2f8762bc21954f61": EDIT,
    "bb23e8093288c547": ABLATION,
    "9c951e88691d284c": RECIPE,
    "ee7d16f437635240": GRAFT,
    "d6923a81b4538ef8": SCHEDULE,
    "0f4e850d3d68eecb": Training(WINDOWS).loss,
    "2eb405523d310bcb": [Metric.loss(WINDOWS).measure, WINDOWS],
    "3199b6658c986fe7": [ANSWERS.measure, [ANSWERS.data[0]._make([(5, 6), (7,)])]],
    "8053c78c507ca748": functools.partial(surgery.opening, names=("graft",)),
}
STORED_FIELDS = {
    surgery.Settings: "method layers strength steps seed templates corpus tokens",
    Control: "prompt answer",
    Moments: "whitener value_transform",
    LayerAlignment: "layer donor_layer alignment chance luckiest",
    Entry: "name provenance how drift",
    surgery.Comparison: "kl max_logit_error top1_agreement prompts tokens",
    Check: "prefix burst max_logit_error kl top1_agreement prefix_effect",
    Timing: "prefix burst cold_seconds warm_seconds",
    CacheSize: "prefix kv_bytes recurrent_bytes",
    ScanSettings: "alpha half_level min_kappa seed attribution",
    Probe: "prompt label group answer",
    CensusRow: "module stream share norm positions",
    SeveranceRow: "module severed cost low high",
    TurnoverRow: "module application turnover cosine",
}


@pytest.mark.parametrize("expected", SIGNED_VALUES)
def test_signed_digest_is_unchanged(expected):
    assert compute_digest(SIGNED_VALUES[expected])[:16] == expected


def test_signed_descriptions_are_unchanged():
    description = EDIT.describe()
    assert [(each["metric"], each["comparison"], each["threshold"]) for each in description.pop("gate")] == [
        *[("installed", ">=", 0.9), ("kept", ">=", 0.9), ("controls", ">=", 1), ("drift", "<=", 0.1)],
        *[("attractor", "<=", 0.25), ("repetition", "<=", 0.05), ("loops", "<=", 0.1), ("growth", "<=", 1)],
        *[("stops", ">=", 0.6), ("related", ">=", 0.5), ("neighbours", ">=", 0.5)],
    ]
    settings = {"method": "rome", "layers": None, "strength": 1.0, "steps": 28, "seed": 3, "tokens": None}
    assert description == {"edit": settings, "facts": 1, "controls": 1}
    assert ABLATION.describe() == {"ablate": [[1, 17], [2, 40]]}
    recipe_digest = "48bf377b5c61c5b4e29634554fefa0b9f074d1403c30fb0de34a4902262eb7ab"
    assert RECIPE.describe() == {"transplant": ["permute"], "recipe": recipe_digest}
    assert GRAFT.describe() == {"graft": "graft", "layers": [1], "seed": 0, "width": 8}
    assert SCHEDULE.describe()["schedule"] == [
        {"phase": "BeforeLoss", "step": 0, "move": {"term": "loss", "scale": 0.5}},
        {"phase": "AfterBackward", "step": 1, "move": {"parameters": "*", "scale": 2.0}},
        {"phase": "AfterStep", "step": 2, "move": {"rate": 0.1}},
    ]
    training = {"steps": 80, "batch": 2, "learning_rate": 0.02, "weight_decay": 0.0}
    assert Training(WINDOWS).describe() == training | {"optimiser": "AdamW", "examples": 4, "trainable": None}


@pytest.mark.parametrize("cls", STORED_FIELDS, ids=lambda cls: cls.__name__)
def test_stored_field_names_are_unchanged(cls):
    assert [field.name for field in dataclasses.fields(cls)] == STORED_FIELDS[cls].split()


def test_stored_keys_of_facts_grafts_and_catalogs_are_unchanged():
    row = {"prompt": "The Eiffel Tower is in", "subject": "Eiffel Tower", "target": "Rome"}
    assert FACT.as_row() == row | {"wordings": ["A Eiffel Tower fica em"]}
    assert GraftDescription.__struct_encode_fields__ == ("format", "layers", "host_layers", "activation", "transposed")
    assert Findings._fields == ("means", "t", "df", "halves", "verdict", "kappa", "attribution", "observations")
    reasons = ["", "", "not finite", "dead", "not significant", "halves disagree", "layer unreliable"]
    reasons += ["too few tokens", "attribution not positive"]
    assert [Verdict(code).reason for code in range(len(Verdict))] == reasons
