"""The report's size limit. benchmarks/diff_speed.py measures the page at 50,000 tensors."""

import re

import numpy as np

import ledger
from ledger.report import page
from tests.ledger.helpers import increment_tensors, save_checkpoint


def test_large_model_lists_its_rare_changes_and_counts_the_rest(tmp_path):
    names = [f"layers.{layer}.experts.{expert}.up.weight" for layer in range(10) for expert in range(300)]
    weights = {name: np.full(2, index, "f4") for index, name in enumerate(names)}
    repository = ledger.init(save_checkpoint(tmp_path / "model", weights), thin=True)
    with repository.change("break") as change:
        change.write(names[-1], np.full(2, np.nan, "f4"))
        change.remove(names[0])
    html = repository.report(tmp_path / "report.html").read_text()
    origins = html[html.index('id="origins"') :]
    assert names[-1] in origins and "2,998 from" in origins and "Not listed: 999 tensors" in origins
    assert "1 tensor dropped" in html and "1 tensor with new non-finite values" in html


def test_page_shrinks_to_its_limit_without_a_broken_link(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_PAGE_SIZE", 20_000)
    for _ in range(14):
        increment_tensors(repository, *"abcdefgh")
    with repository.change("<" * 100_000):
        pass
    html = repository.report(tmp_path / "report.html").read_text()
    shown = re.findall(r'id="record-(\d+)"', html)
    assert len(html.encode()) < 20_000 and html.endswith("</html>") and shown[0] == "15"
    assert f"Not listed: {16 - len(shown)} earlier records" in html
    assert set(re.findall(r'href="#record-(\d+)"', html)) <= set(shown)
