"""Each page's Python examples run in order, and its links lead somewhere."""

import functools
import re
from pathlib import Path

import pytest

import ledger
from surgery import Gate, Settings
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These combine SmolLM2-135M with a model from the Hub. The others run on a tiny model.
REAL_MODEL_PAGES = {"grafts.md", "merging.md"}
FACTS = "prompt,subject,target\nBig Ben is in the city of,Big Ben,Oslo\nThe Louvre is in the city of,Louvre,Rome\n"


def find_examples(page):
    examples = re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(), re.DOTALL)
    return [example for example in examples if "llama-70b" not in example]  # That one needs eight GPUs.


def mark_page(page):
    marks = [pytest.mark.real] if page.name in REAL_MODEL_PAGES else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [mark_page(page) for page in PAGES if find_examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("facts.csv").write_text(FACTS)
    Path("held-out.txt").write_text("\n".join([tiny.TEXT] * 5))
    if page.name in REAL_MODEL_PAGES:
        repository = ledger.init("my-model", "HuggingFaceTB/SmolLM2-135M")
    else:
        repository = ledger.init(tiny.save_checkpoint(tmp_path / "my-model", num_hidden_layers=10))
        # A random model can't meet the gate's limits.
        monkeypatch.setattr("surgery.api.Settings", functools.partial(Settings, tokens=1024, steps=4, strength=8))
        monkeypatch.setattr(Gate, "criteria", ())
    namespace = {}
    for example in find_examples(page):
        exec(compile(example, page, "exec"), namespace)
    assert repository.verify().ok


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
