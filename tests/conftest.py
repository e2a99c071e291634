import gc
import importlib
import json
import os
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# In the `test_families` modules, `make test` runs one model type of each structure. The others are slow.
REPRESENTATIVE_TYPES = {"gpt2", "llama", "gemma3", "gemma4_text", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3"}
REPRESENTATIVE_TYPES |= {"qwen3_next", "lfm2", "falcon_h1", "mamba"}


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on a GPU, and is skipped where there is none")


def pytest_itemcollected(item):
    model_type = item.callspec.params.get("model_type") if hasattr(item, "callspec") else None
    if item.path.name == "test_families.py" and model_type and model_type not in REPRESENTATIVE_TYPES:
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Other tests compare bytes with what the CPU gives, so they and their subprocesses see no GPU."""
    with pytest.MonkeyPatch.context() as patch:
        torch = sys.modules.get("torch")
        # The driver reads the environment once, at this call.
        has_gpu = torch is not None and torch.cuda.is_available()
        if not item.get_closest_marker("cuda"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            if has_gpu:
                patch.setattr(torch.cuda, "is_available", lambda: False)
        elif not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        return (yield)


def pytest_collection_finish():
    # Importing torch and transformers leaves millions of objects, which every full collection would traverse.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # triton reports frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def ledger_home(tmp_path_factory):
    """No test reads or writes the developer's own keys."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LEDGER_")]:
            patch.delenv(name)
        patch.setenv("LEDGER_HOME", str(tmp_path_factory.mktemp("ledger-home")))
        yield


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a package's command in this process. Gives its exit code, and its JSON or all that it printed."""

    def run(package, *words):
        monkeypatch.setattr(sys, "argv", [package.__name__, *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            importlib.import_module(f"{package.__name__}.cli").main()
        out, err = capsys.readouterr()
        return stop.value.code, json.loads(out) if "--json" in words else out + err

    return run
