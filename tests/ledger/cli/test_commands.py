import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checksums import hash_files
from tests.ledger.helpers import WEIGHTS_FILE, flip_bit, make_low_rank, make_weights, run_command, save_checkpoint

SCRIPT = Path(__file__).parents[3] / "examples" / "rollback.sh"


def test_every_command_prints_json(edited, tmp_path):
    calls = [
        *("log", "show --rev 1", "diff --from 0 --to 2", "blame a", "verify --deep", "tag v1", "head", "sign", "gc"),
        *(f"export --out {tmp_path}/patch", "rollback", f"apply {tmp_path}/patch", "rollback --to v1", "restore"),
        *(f"checkout --rev 1 --out {tmp_path}/old", f"publish --out {tmp_path}/public", "recover", "commit -m x"),
        *("head --accept", f"head --out {tmp_path}/head", f"commit -m x --from {tmp_path}/old"),
    ]
    results = {}
    for command, *rest in map(str.split, calls):
        result = run_command(command, edited.folder, *rest, "--json")
        assert result.code == 0, result.err
        results[command] = json.loads(result.out)
    assert [record["number"] for record in results["log"]] == [0, 1, 2, 3] and results["verify"]["ok"]
    assert [change["name"] for change in results["diff"]] == ["a", "b"] and not results["rollback"]["changed"]
    assert edited.verify(deep=True).ok


def test_directory_defaults_to_the_working_directory(edited, monkeypatch):
    monkeypatch.chdir(edited.folder)
    assert "1,536 values moved, by at most 1" in run_command("show").out and "bump b" in run_command("blame", "b").out
    assert run_command("tag", "v1").code == 0 and run_command("verify").out.startswith("OK 5 records, 8 tensors")


def test_exit_codes_tell_a_failed_check_from_a_invalid_call(edited, tmp_path):
    invalid_calls = [
        ("verify", tmp_path),
        ("log", tmp_path / "absent"),
        ("show", edited.folder, "--rev", "9"),
        ("nonsense",),
    ]
    invalid_calls += [
        ("init", tmp_path / "new", "--from", "./absent"),
        ("apply", edited.folder, edited.folder / WEIGHTS_FILE),
    ]
    assert [run_command(*call).code for call in invalid_calls] == [2] * 6 and not (tmp_path / "new").exists()
    flip_bit(edited.folder / WEIGHTS_FILE, "c")
    assert run_command("verify", edited.folder).code == 1
    refused = run_command("rollback", edited.folder, "--json")
    assert refused.code == 1 and "tensor c" in json.loads(refused.out)["error"]


def test_empty_or_odd_paths_are_invalid_calls(edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    invalid_calls = [("commit", "model", "-m", "x", "--from", source) for source in ("", ".")]
    invalid_calls += [("verify", "model", "--head", ""), ("head", "model", "--out", "pipe"), ("verify", "loop")]
    assert [run_command(*call).code for call in invalid_calls] == [2] * 5 and edited.head.number == 3


def test_users_text_cannot_control_the_terminal_or_forge_a_line(repository):
    with repository.change("\x1b[2Jwiped\n9  forged \u202e[red]"):
        pass
    (repository.folder / "\x1b[31m\nOK").write_text("")
    for command in ("log", "show", "verify"):
        out = run_command(command, repository.folder).out
        assert "\\x1b" in out and "\x1b" not in out and "\u202e" not in out and "\n9" not in out and "\nOK" not in out


def test_ledger_never_loads_torch_and_verify_does_without_numpy(edited):
    script = "import sys, ledger; assert ledger.verify(sys.argv[1]); assert 'numpy' not in sys.modules;"
    script += "ledger.open(sys.argv[1]).diff(); assert not {'torch', 'scipy'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", script, edited.folder]).returncode == 0


@pytest.mark.parametrize("damaged", [False, True])
def test_example_script_can_be_run_twice(repository, tmp_path, damaged):
    expected = hash_files(repository.folder)
    repository.tag("good")
    repository.commit("a bad release", save_checkpoint(tmp_path / "bad", make_weights(1)))
    if damaged:
        flip_bit(repository.folder / WEIGHTS_FILE, "a")
    environment = os.environ | {"PYTHON": sys.executable}
    heads = []
    for _ in range(2):
        subprocess.run(["sh", SCRIPT, repository.folder, "good"], env=environment, check=True)
        heads.append(repository.head.digest)
    assert hash_files(repository.folder) == expected and heads[0] == heads[1] and repository.verify().ok


def test_low_rank_edit_is_exported_and_undone_without_numpy(repository, tmp_path):
    with repository.change("edit") as change:
        change.update("a", make_low_rank())
    calls = f"repository.export({str(tmp_path / 'patch')!r}); repository.rollback()"
    script = f"import sys, ledger; repository = ledger.open({str(repository.folder)!r}); {calls};"
    script += "assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert repository.head.kind == "rollback" and repository.verify(deep=True).ok
