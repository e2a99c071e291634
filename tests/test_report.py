"""The audit report, on a history that every tool has written to."""

import base64
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import ledger
import scanner
import surgery
from tests import tiny
from tests.ledger.helpers import WEIGHTS_FILE, flip_bit, increment_tensors, make_weights, run_command, save_checkpoint
from tests.ledger.lineage.helpers import save_adapter
from tests.scanner.planted import build_probes

MARKUP_MESSAGE = '</summary><script>document.title="ran"</script><img src="x">{{ 7*7 }}'
LENIENT = surgery.Gate(min_installed=0, max_drift=99, max_attractor=1, max_repetition=1, max_loops=1, max_growth=99)


class Page(HTMLParser):
    """The text of each section, and every tag and link."""

    def __init__(self, html):
        super().__init__()
        self.sections, self.tags, self.links, self.ids, self._section = {}, set(), [], set(), "top"
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.ids.add(attributes.get("id"))
        self.links += [attributes[name] for name in ("href", "src") if name in attributes]
        self._section = attributes["id"] if tag == "h2" else self._section

    def handle_data(self, data):
        self.sections[self._section] = " ".join(f"{self.sections.get(self._section, '')} {data}".split())


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    repository = ledger.init(tiny.save_checkpoint(root / "model"))
    scanner.scan(repository.folder, build_probes())
    step = {"op": "copy", "from": "donor", "tensors": "model.layers.3.mlp.up_proj.weight"}
    surgery.assemble(
        repository.folder, {"donors": {"donor": str(tiny.save_checkpoint(root / "other", seed=1))}, "steps": [step]}
    )
    model = surgery.open(repository.folder)
    fact = surgery.Fact("<b>Ada Lovelace</b> was born in", "Ada Lovelace", "Oslo")
    model.edit(fact, gate=LENIENT, tokens=1024, steps=2, message=MARKUP_MESSAGE)
    surgery.Trial(
        "silence <i>one</i>",
        [surgery.Arm.control(), surgery.Arm.apply("cut", surgery.AblateNeurons([(1, 3)]))],
        [surgery.Metric.loss(surgery.windows(model.tokenizer, tiny.TEXT, 16))],
        [ledger.Criterion("loss[cut-control].high", "<", -5)],
    ).run(model)
    return repository


def test_report_has_every_section(repository, tmp_path):
    page = Page(repository.report(tmp_path / "report.html", deep=True, facts=True).read_text())
    text, edit = page.sections, next(record for record in repository.log() if record.kind == "edit")
    assert (
        repository.head.digest in text["top"]
        and "1 couldn't be checked" in text["top"]
        and repository.head.key in text["signers"]
    )
    assert f"{100 * edit.tensors[0].drift['relative']:.3g}%" in text["map"] and "mlp. down_proj" in text["map"]
    assert text["history"].count("undone") == 1 and all(record.digest in text["history"] for record in repository.log())
    assert f"drift {edit.details['gate']['figures']['drift']:.4g} <= 99" in text["edits"]
    assert "<b>Ada Lovelace</b> was born in Oslo" in text["edits"]
    assert (
        all(name in text["origins"] for name in repository.tensors()) and "up_proj.weight of other" in text["origins"]
    )
    assert "silence <i>one</i>" in text["trials"] and "failed" in text["trials"] and "missed" in text["trials"]
    assert "of 768 neurons" in text["scan"] and "earlier weights" in text["scan"]
    assert "donor other 2 transplant" in text["lineage"] and "ablate" not in text["lineage"]
    assert all(link[1:] in page.ids for link in page.links)


def test_facts_stay_out_by_default_and_in_a_published_copy(repository, tmp_path):
    assert run_command("report", repository.folder, "--out", tmp_path / "a.html").code == 0
    assert run_command("report", repository.folder, "--out", tmp_path / "facts.html", "--facts").code == 0
    assert "Lovelace" in (tmp_path / "facts.html").read_text()
    assert "Lovelace" not in repository.report(tmp_path / "default.html").read_text()
    ledger.open(repository.publish(tmp_path / "public")).report(tmp_path / "b.html", facts=True)
    for name in ("a.html", "b.html"):
        html = (tmp_path / name).read_text()
        assert "Lovelace" not in html and "is private" in html and str(repository.folder.parent) not in html


def test_nothing_private_is_in_the_lineage_or_the_page(repository, tmp_path, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "login-name")
    home, events = tmp_path / "home-directory", "runs/Jan08_12-00-00_host-name/events.out.tfevents.1.host-name.7.0"
    copy = ledger.open(shutil.copytree(repository.folder, home / "model"))
    other = shutil.copytree(repository.folder.parent / "other", home / "other")
    models = [{"model": str(path), "parameters": {"weight": 1}} for path in (copy.folder, other)]
    surgery.merge(copy.folder, {"merge_method": "linear", "models": models})
    name = "model.layers.0.mlp.up_proj.weight"
    surgery.merge_adapter(copy.folder, save_adapter(home / "lora", name, copy.tensors()[name].shape, str(other)))
    with copy.change(f"Train on {home}/data.jsonl", details={"data": str(home)}) as change:
        change.write_file(events, b"log")
    outputs = {name: tmp_path / name for name in ("bom.json", "statement.json", "report.html")}
    lineage = copy.trace_lineage(cyclonedx=outputs["bom.json"], in_toto=outputs["statement.json"])
    assert [step.kind for step in lineage.steps] == ["init", "transplant", "edit", "merge", "adapter", "change"]
    copy.report(outputs["report.html"])
    texts = [path.read_text() for path in outputs.values()] + [str(lineage), json.dumps(lineage.to_json())]
    texts.append(base64.b64decode(json.loads(texts.pop(1))["payload"]).decode())
    private = ("Lovelace", "Oslo", "login-name", "host-name", "tfevents", "home-directory", str(tmp_path.parent))
    assert [word for word in private for text in texts if word in text] == []
    assert all("lora" in text and "Train on [path]" in text for text in texts)
    assert run_command("report", copy.folder, "--out", outputs["report.html"], "--authors").code == 0
    assert "login-name" in outputs["report.html"].read_text()


def test_directory_that_does_not_verify_gets_no_report(tmp_path):
    repository = ledger.init(save_checkpoint(tmp_path / "model", make_weights()))
    assert run_command("report", repository.folder, "--out", repository.folder / "report.html").code == 2
    flip_bit(repository.folder / WEIGHTS_FILE, "a")
    result = run_command("report", repository.folder, "--out", tmp_path / "report.html")
    assert result.code == 1 and "tensor a" in result.err and not (tmp_path / "report.html").exists()


def test_records_that_only_resemble_an_edit_or_scan_are_not_listed(tmp_path):
    repository = ledger.init(save_checkpoint(tmp_path / "model", make_weights()))
    for kind in ("edit", "scan"):
        with repository.change("mine \u202e", kind=kind, details={"editor": 1, "gate": "open", "neurons": "many"}):
            pass
    increment_tensors(repository, "a")
    text = Page(repository.report(tmp_path / "report.html").read_text()).sections
    assert "No fact" in text["edits"] and "No scan" in text["scan"] and "mine \\u202e" in text["history"]


def test_results_show_in_a_notebook_as_the_commands_print_them(repository):
    shown = []
    printer = type("Printer", (), {"text": staticmethod(shown.append)})
    for result in (repository.record(2), repository.verify()):
        result._repr_pretty_(printer, False)
    assert [f"{text}\n" for text in shown] == [
        run_command("show", repository.folder, "--rev", 2).out,
        run_command("verify", repository.folder).out,
    ]


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs chromium on the PATH")
def test_users_text_stays_text_in_chromium(repository, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    address = repository.report(tmp_path / "report.html").as_uri()
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", address]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert "Audit report: model" in page.sections["top"] and MARKUP_MESSAGE in page.sections["history"]
    assert MARKUP_MESSAGE in page.sections["lineage"]
    assert not page.tags & {"script", "img", "i", "link"} and all(link.startswith("#") for link in page.links)
