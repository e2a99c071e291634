import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import ledger
import surgery
from surgery.cli import app
from surgery.evaluation import comparison, model_divergence
from tests import tiny

PROMPTS = ["The capital of France is Paris", "Ada", "The river runs to the sea, and the people walk"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return tiny.save_checkpoint(root / "first"), tiny.save_checkpoint(root / "second", seed=1)


@pytest.mark.parametrize("repeats", [1, 40])  # The logits of many prompts are streamed, not kept.
def test_figures_equal_the_textbook(models, repeats, monkeypatch):
    monkeypatch.setattr(model_divergence, "_BATCH_TOKENS", 100)
    rows = [torch.tensor([tiny.build_tokenizer()(text).input_ids]) for text in PROMPTS]
    p, q = (
        torch.cat([model(row).logits[0] for row in rows]) for model in (tiny.build_model(), tiny.build_model(seed=1))
    )
    result = surgery.compare(*models, prompts=PROMPTS * repeats)
    assert result.kl == pytest.approx(float(torch.kl_div(q.log_softmax(-1), p.softmax(-1)).sum(-1).mean()), rel=1e-4)
    assert result.max_logit_error == pytest.approx(float((p - q).abs().max()), rel=1e-4)
    assert result.top1_agreement == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))
    assert result.tokens == len(p) * repeats


def test_revisions_default_to_the_last_change(models, tmp_path):
    repository = ledger.init(tmp_path / "model", models[0])
    with pytest.raises(ledger.UsageError, match="no change"):
        surgery.compare(repository.folder)
    repository.commit("other weights", models[1])
    repository.tag("note")
    assert surgery.compare(repository.folder) == surgery.compare(*models)
    surgery.assemble(repository.folder, {"steps": [{"op": "drop_layers", "layers": 3}]})
    expected = surgery.compare(models[1], repository.checkout(tmp_path / "shorter"))
    assert surgery.compare(repository.folder) == expected != surgery.compare(*models)
    same = surgery.compare(repository.folder, models[0], base=0)
    assert (same.kl, same.max_logit_error, same.top1_agreement) == (0, 0, 1) and repository.verify().ok


def test_conditions_leave_out_the_grafts_of_an_earlier_revision(models, tmp_path):
    tracked_model = surgery.open(ledger.init(tmp_path / "model", models[0]).folder)
    surgery.Graft([1], models[1])(tracked_model)
    trained = surgery.train(tracked_model, surgery.Training(torch.arange(2, 98).view(8, 12), steps=2))
    tracked_model.rollback(0)
    tokens = torch.tensor([tracked_model.tokenizer(PROMPTS[0]).input_ids])
    host, grafted = (surgery.open(tmp_path / "model", rev).model(tokens).logits for rev in (0, trained))
    measured = surgery.compare(tmp_path / "model", base=0, rev=trained, prompts=PROMPTS[:1])
    assert measured.max_logit_error == pytest.approx(float((host - grafted).abs().max()), rel=1e-3) != 0
    result = surgery.assemble(tmp_path / "new", {"require": ["kl < 1"]}, source=tmp_path / "model", rev=trained)
    assert result.comparison.max_logit_error == 0 and ledger.verify(tmp_path / "new").ok


def test_a_vocabulary_error_tells_two_revisions_apart(models, tmp_path):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(["<pad>"])
    repository = ledger.init(tmp_path / "m", models[0])
    tokenizer.save_pretrained(repository.folder)
    repository.commit("add a token")
    with pytest.raises(ledger.UsageError, match="absent in revision 0 of m and '<pad>' in revision 1 of m"):
        surgery.compare(repository.folder)


def test_nothing_is_reported_when_it_would_mean_nothing(models, tmp_path):
    words = tiny.build_tokenizer()
    words.add_tokens(["<new>"])
    with pytest.raises(ledger.UsageError, match="vocabularies differ"):
        surgery.compare(models[0], tiny.save_checkpoint(tmp_path / "words", tokenizer=words))
    with pytest.raises(ledger.UsageError, match="reads 256"):
        surgery.compare(*models, prompts=["Paris " * 300])
    repository = ledger.init(tmp_path / "broken", models[0])
    with repository.change("break") as change:
        change.write("model.norm.weight", torch.full([64], torch.nan))
    with pytest.raises(ledger.Refused, match="aren't finite"):
        surgery.compare(repository.folder)


@pytest.mark.parametrize("text", ["kl", "kl = 1", "loss < 1", "kl < nan", "kl < 1e999"])
def test_wrong_condition_is_refused(text):
    with pytest.raises(ledger.UsageError):
        comparison.parse_criteria([text])


@pytest.mark.parametrize(("name", "text"), [("p.txt", "\ufeffa, b\r\n\r\nc\r\n"), ("p.csv", 'Prompt\n"a, b"\nc\n')])
def test_prompt_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert comparison.read_prompts(tmp_path / name) == ["a, b", "c"]


def test_commands(models, tmp_path):
    recipe = models[0].parent / "recipe.toml"
    recipe.write_text('\ufeff[donors]\nd = "second"\n\n[[steps]]\nop = "stack"\nlayers = ["0-2", "d:3"]\n', "utf-8")
    arguments = ["transplant", tmp_path / "new", "--from", models[0], "--recipe", recipe, "--json"]
    script = "import sys, surgery.cli\ntry: surgery.cli.main()\nfinally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["certified"] == 38 and ledger.verify(tmp_path / "new").ok

    def invoke(*words):
        return CliRunner().invoke(app, list(map(str, words)))

    assert "Dry run" in invoke("transplant", tmp_path / "new", "--recipe", recipe, "--dry-run").stdout
    assert (
        json.loads(invoke("compare", models[0], tmp_path / "new", "--json").stdout)
        == surgery.compare(models[0], tmp_path / "new").to_json()
    )
    assert isinstance(invoke("compare", *models, "--require", "kl < 1e-6").exception, ledger.Refused)
    fields = json.loads(invoke("calibrate", tmp_path / "new", "--json").stdout)
    assert [fields[key] for key in ("tensors", "certified", "already_equal", "kl", "max_logit_error")] == [
        38,
        38,
        0,
        0,
        0,
    ]
