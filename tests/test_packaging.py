"""The wheel works away from the checkout, and the commands start without the heavy libraries."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.ledger.helpers import make_weights, save_checkpoint

ROOT = Path(__file__).parents[1]


def test_wheel_carries_its_data(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"ledger", "surgery", "scanner"}
    assert "scanner/probes.csv" in names
    # Without `site`, the checkout's editable install is out of reach.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
    save_checkpoint(tmp_path / "model", make_weights())
    for command in (["init", "model"], ["report", "model", "--out", "report.html"]):
        subprocess.run([sys.executable, "-S", "-m", "ledger", *command], cwd=tmp_path, env=environment, check=True)
    assert "Verified" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("package", ["ledger", "surgery", "scanner"])
def test_help_imports_nothing_heavy(package):
    command = [sys.executable, "-X", "importtime", "-m", package, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "transformers", "scipy", "matplotlib"}
