import subprocess
import sys

import pytest

import surgery
from tests.checksums import hash_files
from tests.surgery.tracked_models import ADA, GUIDO, MARIE, has_stock_continuation, open_warm_model

QUICK = ("--tokens", 1024, "--max-growth", 5, "--max-drift", 1)
ONE = ("--prompt", ADA.prompt, "--subject", ADA.subject, "--target", ADA.target, *QUICK)


@pytest.fixture
def folder(tmp_path):
    tracked_model = open_warm_model(tmp_path / "model")
    yield tracked_model.ledger.folder
    assert tracked_model.ledger.verify().ok


def test_edit_ask_list_score_and_retract(run, folder, tmp_path, monkeypatch):
    facts = tmp_path / "facts.csv"
    facts.write_text(
        "prompt,subject,target,old_answer,paraphrase,neighbour\n"
        f"{ADA.prompt},{ADA.subject},Rome,London,the sea. {ADA.prompt},{MARIE.prompt}\n"
        f"{GUIDO.prompt},{GUIDO.subject},English,music,the sea. {GUIDO.prompt},Marie Curie speaks\n"
    )
    code, text = run(surgery, "edit", folder, "--facts", facts, "--layers", "0-1", *QUICK)
    assert code == 0
    assert "Installed 2 of 2 facts in layers 0, 1." in text
    monkeypatch.chdir(folder)
    assert run(surgery, "ask", ADA.prompt, "--json")[1]["answer"].startswith(" Rome")
    assert "London" in run(surgery, "ask", folder, ADA.prompt, "--rev", 0)[1]
    assert [(each["target"], each["holds"]) for each in run(surgery, "facts", "--json")[1]["facts"]] == [
        ("Rome", True),
        ("English", True),
    ]
    after, before = (run(surgery, "eval", "--facts", facts, "--rev", rev, "--json")[1] for rev in (1, 0))
    assert (after["efficacy"], after["paper_efficacy"], after["locality"]) == (100, 100, 100)
    assert (before["efficacy"], before["paraphrase"], before["score"]) == (0, 0, 0)
    assert "looser" in run(surgery, "eval", "--facts", facts)[1]
    assert run(surgery, "retract", "--prompt", ADA.prompt, *QUICK)[0] == 0
    assert has_stock_continuation(folder, ADA.prompt, " London")


def test_refusal_exits_1_with_its_figures_and_a_dry_run_writes_nothing(run, folder):
    before = hash_files(folder)
    code, result = run(surgery, "edit", folder, *ONE, "--max-drift", 0, "--json")
    assert (code, result["ok"], result["record"]) == (1, False, None)
    assert result["reasons"][0].startswith("drift is")
    code, text = run(surgery, "edit", folder, *ONE, "--dry-run")
    assert code == 0
    assert "would pass" in text
    assert hash_files(folder) == before


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (("--prompt", "Ada"), "either --facts"),
        (("--prompt", "Where was she born?", "--subject", "Ada Lovelace", "--target", "Rome"), "isn't in"),
        ((*ONE, "--layers", "7-3"), "layers"),
        ((*ONE, "--method", "magic"), "magic"),
        ((*ONE, "--min-installed", 90), "0 to 1"),
        ((*ONE, "--device", "abacus"), "abacus"),
    ],
)
def test_wrong_call_exits_2(run, folder, words, problem):
    code, text = run(surgery, "edit", folder, *words)
    assert code == 2
    assert problem in text


def test_help_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "surgery", "edit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-drift" in result.stdout
    assert " torch" not in result.stderr
