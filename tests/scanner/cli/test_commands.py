import json
import subprocess
import sys

import ledger
import scanner.cli
import surgery.cli
from tests import tiny
from tests.scanner import planted


def test_scan_show_ablate_diff_and_roll_back(tmp_path, run):
    repository = planted.create_repository(tmp_path / "model")
    probe_file, csv_file = tmp_path / "probes.csv", tmp_path / "top.csv"
    probe_file.write_text(
        "prompt,label\n" + "".join(f'"{probe.prompt}",{probe.label}\n' for probe in planted.build_probes())
    )
    code, result = run(
        scanner, "scan", repository.folder, "--probes", probe_file, "--plot", tmp_path / "layers.png", "--json"
    )
    assert (code, result["neurons"], result["labelled"], result["abstained"]) == (0, 768, 6, 762)
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")

    code, output = run(scanner, "show", repository.folder, "--label", "rome", "--csv", csv_file)
    assert (code, output.count(" rome "), "1:150" in output) == (0, 4, True)
    catalog = scanner.load(repository.folder)
    assert set(catalog.layer[catalog.select(layers=0)]) == {0}
    assert run(surgery, "ablate", repository.folder, "--from", csv_file, "--json") == (0, {"record": 2, "neurons": 3})
    assert run(scanner, "diff", repository.folder, "--json")[1]["changed"] == [[1, 150], [3, 9], [3, 191]]
    assert "changed 3:9 3:191" in run(scanner, "diff", repository.folder)[1]
    assert (
        run(scanner, "show", repository.folder)[0]
        == run(surgery, "ablate", repository.folder, "--from", csv_file)[0]
        == 1
    )

    repository.rollback()
    assert run(scanner, "show", repository.folder, "--top", 3, "--json")[1]["matched"] == 3
    assert repository.verify().ok


def test_a_scan_with_no_labels_is_recorded_and_too_few_prompts_are_refused(tmp_path, run):
    repository, probe_file = planted.create_repository(tmp_path / "model"), tmp_path / "probes.json"
    rows = [{"prompt": probe.prompt, "label": f"${i // 2 % 2}$"} for i, probe in enumerate(planted.build_probes())]
    probe_file.write_text(json.dumps(rows))
    code, result = run(
        scanner, "scan", repository.folder, "--probes", probe_file, "--plot", tmp_path / "a.svg", "--json"
    )
    assert (code, result["labelled"]) == (0, 0)
    probe_file.write_text(json.dumps(rows[:12]))
    code, message = run(scanner, "scan", repository.folder, "--probes", probe_file)
    assert (code, "'$0$' has 6" in message, repository.head.number) == (2, True, 1)
    assert repository.verify().ok


def test_trace_writes_a_plot_and_an_invalid_output_path_is_refused(tmp_path, run):
    repository = planted.create_repository(tmp_path / "model")
    arguments = ("trace", repository.folder, "--prompt", r"The $\oops$ Tower is in", "--subject", "Tower")
    code, output = run(scanner, *arguments, "--plot", tmp_path / "trace.svg")
    assert (code, "Tower*" in output, "<svg" in (tmp_path / "trace.svg").read_text()) == (0, True, True)
    for path in (repository.folder / "trace.png", tmp_path / "absent" / "trace.png", tmp_path / "trace.doc"):
        assert (
            run(scanner, *arguments, "--plot", path)[0]
            == run(scanner, "scan", repository.folder, "--plot", path)[0]
            == 2
        )
    assert repository.head.number == 0
    assert repository.verify().ok


def test_a_mixture_of_experts_is_scanned_ablated_and_measured(tmp_path, run):
    repository = ledger.init(tiny.save_checkpoint(tmp_path / "model", "deepseek_v3"))
    folder, csv_file, text_file = repository.folder, tmp_path / "rows.csv", tmp_path / "text.txt"
    scanner.scan(folder, planted.build_probes())
    code, result = run(scanner, "show", folder, "--layer", 3, "--expert", 2, "--top", 2, "--csv", csv_file, "--json")
    locations = sorted([row["layer"], row["expert"], row["neuron"]] for row in result["rows"])
    assert (code, result["experts"]["routed"], [location[:2] for location in locations]) == (0, 8, [[3, 2]] * 2)
    assert run(surgery, "ablate", folder, "--from", csv_file, "--neurons", "3:0:9,3:9", "--json")[1]["neurons"] == 4
    assert run(scanner, "diff", folder, "--json")[1]["changed"] == [[3, 0, 9], *locations, [3, 9]]

    text_file.write_text(tiny.TEXT)
    arguments = "experts", folder, "--text", text_file
    code, result = run(scanner, *arguments, "--csv", csv_file, "--plot", tmp_path / "experts.svg", "--json")
    assert (code, result["state"], repository.head.kind) == (0, repository.head.state, "experts")
    assert [key for key, value in result.items() if isinstance(value, list)] == ["experts"]
    assert csv_file.read_text().splitlines()[1:] == [",".join(map(str, row.values())) for row in result["experts"]]
    assert len(run(scanner, *arguments)[1].splitlines()) == 3
    assert repository.verify().ok


def test_help_imports_no_numerical_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "scanner", "--help"], capture_output=True, text=True
    )
    assert (process.returncode, "scan" in process.stdout) == (0, True)
    assert not {"torch", "numpy", "scipy"} & set(process.stderr.split())
