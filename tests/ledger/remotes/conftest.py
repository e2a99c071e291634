import os
import secrets
import shutil

import pytest

from tests.ledger.remotes.helpers import Team
from tests.s3_server import run_s3_server


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    """A killed process loses nothing that the kernel has, so syncing would only slow these tests."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def team(tmp_path, repository):
    return Team(tmp_path, repository, tmp_path / "remote")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if shutil.which("minio") is None:
        pytest.skip("minio isn't on PATH")
    with run_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.xdist_group("s3"))])
def url(request, tmp_path):
    return str(tmp_path / "remote") if request.param == "directory" else request.getfixturevalue("s3_url")


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3_server.bucket}/{secrets.token_hex(4)}"
