"""The loader's rules, compared with the files that transformers opens."""

import contextlib
import ctypes
import json
import os
import re
import shutil
import struct
import sys
from pathlib import Path

import pytest
import transformers
from safetensors.numpy import load_file, save_file

import ledger
from ledger.formats.loader_rules import LoaderRules
from tests import tiny
from tests.ledger.helpers import INDEX_FILE, WEIGHTS_FILE, increment_tensors

TENSOR = "model.norm.weight"
RANK_SHARD = "shard-00001-model-00001-of-00001.safetensors"
needs_inotify = pytest.mark.skipif(sys.platform != "linux", reason="inotify is Linux's")


@contextlib.contextmanager
def record_opened_files(root):
    """Collect the files opened under `root`. The kernel reports the Rust readers too, which audit hooks miss."""
    in_open, in_isdir, opened = 0x20, 0x40000000, set()
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as queue:
        directories = [root, *(path for path in root.rglob("*") if path.is_dir())]
        watches = {libc.inotify_add_watch(queue.fileno(), bytes(path), in_open): path for path in directories}
        yield opened
        events = queue.readall() or b""
    while events:
        watch, mask, _, length = struct.unpack_from("iIII", events)
        if not mask & in_isdir:
            opened.add(str((watches[watch] / events[16 : 16 + length].rstrip(b"\0").decode()).relative_to(root)))
        events = events[16 + length :]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tokenizer = tiny.build_tokenizer(chat=True)
    return tiny.save_checkpoint(
        tmp_path_factory.mktemp("original"), tokenizer=tokenizer, num_hidden_layers=1, tie_word_embeddings=False
    )


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def update_json(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def move_file(directory, source, target):
    (directory / target).parent.mkdir(exist_ok=True)
    (directory / source).rename(directory / target)


def write_index(directory, index, shard):
    names = load_file(directory / WEIGHTS_FILE)
    move_file(directory, WEIGHTS_FILE, shard)
    (directory / index).parent.mkdir(exist_ok=True)
    update_json(directory / index, metadata={}, weight_map=dict.fromkeys(names, shard))


def keep_plain(directory):
    return WEIGHTS_FILE


def put_shards_in_subdirectory(directory):
    write_index(directory, INDEX_FILE, "parts/one.safetensors")
    return "parts/one.safetensors"


def configure_weights(directory):
    move_file(directory, WEIGHTS_FILE, "sub/w.safetensors")
    update_json(directory / "config.json", transformers_weights="sub/w.safetensors")
    return "sub/w.safetensors"


def put_index_in_subdirectory(directory):
    write_index(directory, f"sub/{INDEX_FILE}", "part.safetensors")
    shutil.copy(directory / "part.safetensors", directory / "sub")
    update_json(directory / "config.json", transformers_weights=f"sub/{INDEX_FILE}")
    return "part.safetensors"


def select_versioned_config(directory):
    shutil.copy(directory / "config.json", directory / "config.4.0.0.json")
    update_json(directory / "config.json", configuration_files=["config.4.0.0.json"])
    move_file(directory, WEIGHTS_FILE, "sub/w.safetensors")
    update_json(directory / "config.4.0.0.json", transformers_weights="sub/w.safetensors")
    return "sub/w.safetensors"


def use_rank_shard(directory):
    move_file(directory, WEIGHTS_FILE, RANK_SHARD)
    return RANK_SHARD


def redirect_tokenizer(directory):
    move_file(directory, "tokenizer.json", "sub/tokenizer.4.0.json")
    update_json(directory / "tokenizer_config.json", fast_tokenizer_files=["sub/tokenizer.4.0.json"])
    return WEIGHTS_FILE


def add_templates_and_legacy_files(directory):
    (directory / "additional_chat_templates").mkdir()
    (directory / "additional_chat_templates" / "tools.jinja").write_text("x")
    for name in ("special_tokens_map.json", "added_tokens.json"):
        update_json(directory / name)
    update_json(directory / "tokenizer_config.json", special_tokens_map_file="/stale/special_tokens_map.json")
    return WEIGHTS_FILE


@needs_inotify
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "arrange",
    [
        *(keep_plain, put_shards_in_subdirectory, configure_weights, put_index_in_subdirectory),
        *(select_versioned_config, use_rank_shard, redirect_tokenizer, add_templates_and_legacy_files),
    ],
)
def test_every_file_that_transformers_opens_is_tracked_and_edits_reach_it(directory, arrange):
    expected_weights = arrange(directory)
    (directory / "train.log").write_text("")
    (directory / ".ledgerignore").write_text("*\n")
    repository = ledger.init(directory)
    assert [change.file for change in increment_tensors(repository, TENSOR).tensors] == [expected_weights]
    with record_opened_files(directory) as opened:
        transformers.AutoTokenizer.from_pretrained(directory)
        transformers.GenerationConfig.from_pretrained(directory)
        model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    assert model.get_parameter(TENSOR).eq(2).all()
    assert {path for path in opened if path.endswith(".safetensors")} == {expected_weights}
    assert opened <= repository.state().files.keys() and "train.log" not in repository.state().files


@needs_inotify
def test_every_file_that_a_processor_opens_is_tracked(directory):
    extractor = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(extractor, tiny.build_tokenizer()).save_pretrained(directory)
    extractor.save_pretrained(directory)
    (directory / ".ledgerignore").write_text("*\n")
    tracked = ledger.init(directory).state().files.keys()
    with record_opened_files(directory) as opened:
        transformers.AutoProcessor.from_pretrained(directory)
    assert "processor_config.json" in opened and opened <= tracked


def test_file_names_that_any_model_class_declares_are_covered():
    models, names = Path(transformers.__file__).parent / "models", set()
    for pattern, declaration in (
        ("*/tokenization_*.py", r"VOCAB_FILES_NAMES = \{(.*?)\}"),
        ("*/configuration_*.py", r"extra_(?:config_)?files:[^=]*= \((.*?)\)"),
    ):
        for source in models.glob(pattern):
            for body in re.findall(declaration, source.read_text(), re.DOTALL):
                names.update(re.findall(r'"([\w-]+\.[\w.]+)"', body))
    rules = LoaderRules((), lambda path: b"")
    assert len(names) > 20 and [name for name in names if not rules.is_read(name)] == []


def test_new_tensor_is_indexed_relative_to_the_root(directory):
    put_index_in_subdirectory(directory)
    with ledger.init(directory).change("add") as change:
        change.put("extra", change.read(TENSOR))
    assert json.loads((directory / "sub" / INDEX_FILE).read_text())["weight_map"]["extra"] == "part.safetensors"


@pytest.mark.parametrize(
    ("file", "fields", "named"),
    [
        ("config.4.0.0.json", {"transformers_weights": ".cache/w.safetensors"}, ".cache/w.safetensors"),
        ("config.9.0.0.json", {"transformers_weights": "w.safetensors"}, "version of transformers"),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../tokenizer.4.0.json"]}, "../tokenizer.4.0.json"),
        ("tokenizer_config.json", {"fast_tokenizer_files": [".cache/tokenizer.4.0.json"]}, ".cache/tokenizer"),
        ("tokenizer_config.json", {"vocab": "elsewhere/vocab.json"}, "vocab"),
    ],
)
def test_redirection_to_untracked_bytes_is_refused(directory, file, fields, named):
    update_json(directory / "config.json", configuration_files=["config.4.0.0.json", "config.9.0.0.json"])
    if file == "config.4.0.0.json":
        update_json(directory / "config.9.0.0.json", **fields)
    update_json(directory / file, **fields)
    with pytest.raises(ledger.FormatError, match=re.escape(named)):
        ledger.init(directory)


def test_rank_shard_beside_consolidated_weights_is_refused(directory):
    save_file(load_file(directory / WEIGHTS_FILE), directory / RANK_SHARD)
    with pytest.raises(ledger.FormatError, match=RANK_SHARD):
        ledger.init(directory)


@pytest.mark.parametrize(("first", "second", "stale"), [("1GB", "100KB", WEIGHTS_FILE), ("100KB", "1GB", INDEX_FILE)])
def test_stale_file_after_save_pretrained_is_named(tmp_path, first, second, stale):
    repository = ledger.init(tiny.save_checkpoint(tmp_path / "model", shard=first, num_hidden_layers=1))
    model = tiny.build_model(seed=1, num_hidden_layers=1)
    model.save_pretrained(repository.folder, max_shard_size=second)
    with pytest.raises(ledger.FormatError, match=f"If {stale} is stale|remove {stale}"):
        repository.commit("tuned")
    (repository.folder / stale).unlink()
    repository.commit("tuned")
    name = "model.embed_tokens.weight"
    assert (repository.read(name) == model.get_parameter(name).numpy()).all() and repository.verify().ok
