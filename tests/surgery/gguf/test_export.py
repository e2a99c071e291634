"""Exports of tiny models. Their base files come from a small converter here, which shares no code with the export."""

import hashlib
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ledger
import surgery
from surgery import Control, Fact, Gate
from surgery.editing.history import attach_facts
from surgery.gguf.quantisation import dequantise_bytes, is_rounded_from, list_precisions, quantise_values
from tests import tiny
from tests.gguf_files import read_tensors, read_values, save_gguf

DOWN, QUERY, KEY = (f"model.layers.1.{name}_proj.weight" for name in ("mlp.down", "self_attn.q", "self_attn.k"))
GGUF_DOWN = "blk.1.ffn_down.weight"
ARCHITECTURES = {"llama": "llama", "gpt2": "gpt2", "gpt_neox": "gptneox", "gemma2": "gemma2", "qwen3_moe": "qwen3moe"}


def convert_tensors(directory, kind="llama"):
    tensors = {name: value.float().numpy() for name, value in load_file(directory / "model.safetensors").items()}
    name_map = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[ARCHITECTURES[kind]], 2)
    converted = {}
    for name, values in tensors.items():
        if kind == "llama" and re.search("[qk]_proj", name):
            values = values[[row // 16 * 16 + row % 16 // 2 + 8 * (row % 2) for row in range(len(values))]]
        elif kind == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            values = values.T
        elif "query_key_value" in name:
            values = values[sorted(range(len(values)), key=lambda row: row // 16 % 3)]
        elif kind == "gemma2" and "norm" in name:
            values = values + 1
        elif match := re.fullmatch(r"(.*experts)\.\d(.*)", name):
            name, values = match[1] + match[2], np.stack([tensors[f"{match[1]}.{i}{match[2]}"] for i in range(4)])
        converted[name_map.get_name(name, (".weight", ".bias"))] = np.ascontiguousarray(values)
    return converted


def save_base(directory, path, dtype, kind="llama", tensors=None, **options):
    tensors = tensors or convert_tensors(directory, kind)
    dtypes = {name: dtype for name, values in tensors.items() if values.ndim > 1}
    return save_gguf(tensors, path, dtypes, ARCHITECTURES[kind], block_count=2, **options)


def perturb_tensors(repository, *names, scale=0.02):
    rng = np.random.default_rng(repository.head.number)
    with repository.change("tune") as change:
        for name in names:
            values = change.read(name)
            change.write(name, (values + scale * rng.standard_normal(values.shape)).astype(values.dtype))
    return change.record


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16, num_hidden_layers=2)


@pytest.fixture
def repository(checkpoint, tmp_path):
    return ledger.init(shutil.copytree(checkpoint, tmp_path / "model"))


@pytest.fixture
def base(checkpoint, tmp_path):
    return save_base(checkpoint, tmp_path / "base.gguf", "Q4_0")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "output").mkdir()
    return tmp_path / "output" / "edited.gguf"


def test_command_carries_changed_tensors_keeps_the_others_and_records_the_revision(repository, base, out, run):
    record = perturb_tensors(repository, DOWN, QUERY, KEY)
    code, result = run(surgery, "export", repository.folder, "--gguf", base, "--out", out, "--json")
    assert code == 0 and result["tensors"] == {f"blk.1.{n}.weight": "Q4_0" for n in ("ffn_down", "attn_q", "attn_k")}
    expected = read_tensors(save_base(repository.folder, base.with_name("expected.gguf"), "Q4_0"))
    for (name, actual), original in zip(read_tensors(out).items(), read_tensors(base).values(), strict=True):
        assert actual.data.tobytes() == expected[name].data.tobytes()
        assert (actual.data.tobytes() != original.data.tobytes()) == (name in result["tensors"])
    fields = {key: field.contents() for key, field in gguf.GGUFReader(out).fields.items()}
    assert (fields["weightledger.record"], fields["tokenizer.ggml.tokens"]) == (record.digest, ["a", "", "層"])
    details = repository.head.details
    assert (details["revision"], details["sha256"]) == (1, hashlib.sha256(out.read_bytes()).hexdigest())
    assert repository.verify().ok and repository.rollback().details["to"] == 0
    assert run(surgery, "export", repository.folder, "--gguf", base, "--out", out)[0] == 2


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gemma2", "qwen3_moe"])
def test_layouts_are_proved_and_judged(kind, tmp_path, out):
    """Every tensor changes, so the drift is zero only if each one reaches the judged model in the right layout."""
    options = {"tie_word_embeddings": True} if kind == "gemma2" else {}
    repository = ledger.init(tiny.save_checkpoint(tmp_path / "model", kind, num_hidden_layers=2, **options))
    perturb_tensors(repository, *repository.tensors())
    base = save_base(repository.folder, tmp_path / "base.gguf", "F32", kind)
    perturb_tensors(repository, *repository.tensors())
    result = surgery.export_gguf(repository.folder, base, out)
    assert result.base_revision == 1 and abs(result.verdict.figures["drift"]) < 1e-6
    expected, actual = convert_tensors(repository.folder, kind), read_values(out)
    assert expected.keys() == actual.keys() and all(np.array_equal(actual[name], expected[name]) for name in expected)


def test_split_base_with_a_separate_output_layer_becomes_one_file(repository, tmp_path, out):
    tensors = convert_tensors(repository.folder)
    tensors |= {"output.weight": tensors["token_embd.weight"], "rope_freqs.weight": np.ones(3, np.float32)}
    save_base(None, tmp_path / "base.gguf", "Q8_0", tensors=tensors, split_max_tensors=12)
    perturb_tensors(repository, "model.embed_tokens.weight")
    result = surgery.export_gguf(repository.folder, tmp_path / "base-00001-of-00002.gguf", out)
    assert result.dtypes == {"token_embd.weight": "Q8_0", "output.weight": "Q8_0"}
    assert list(read_tensors(out)) == list(tensors) and "split.count" not in gguf.GGUFReader(out).fields


def list_fragile_facts(repository):
    """The prompts with the narrowest lead for their next word, which any rounding is likely to change."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(repository.folder, dtype=torch.float32),
        tiny.build_tokenizer(),
    )
    prompts = [
        f"{first} {second}" for first in ("The", "Ada", "It", "Marie") for second in sorted({*tiny.TEXT.split()})
    ]
    rows = {prompt: row for prompt, row in zip(prompts, tokenizer(prompts).input_ids, strict=True) if len(row) == 2}
    top = model(torch.tensor([*rows.values()])).logits[:, -1].topk(2)
    answers = sorted(
        zip((-top.values.diff()[:, 0]).tolist(), rows, tokenizer.batch_decode(top.indices[:, :1]), strict=True)
    )
    return [Fact(prompt, None, word[1:]) for _, prompt, word in answers if re.fullmatch(r" \w+", word)][:16]


def record_edit(repository, facts=(), controls=()):
    with repository.change("edit", kind="edit") as change:
        attach_facts(change, facts, [], [], controls, [])
        change.write_file("notes.md", b"A record is in force only if it changes a file.")


@pytest.fixture
def mixed_base(checkpoint, tmp_path):
    """Only the tensor that the tests change is quantised."""
    return save_gguf(convert_tensors(checkpoint), tmp_path / "mixed.gguf", {GGUF_DOWN: "Q4_0"}, block_count=2)


@pytest.mark.parametrize("metric", ["installed", "controls", "drift"])
def test_precision_rises_until_the_gate_passes(repository, mixed_base, out, metric):
    perturb_tensors(repository, DOWN, scale={"installed": 0.1, "controls": 0.003, "drift": 1}[metric])
    if metric != "drift":
        facts = list_fragile_facts(repository)
        record_edit(
            repository, *((facts,) if metric == "installed" else ((), [Control(f.prompt, f.target) for f in facts]))
        )
    gate = Gate(min_installed=1, max_loops=1, max_drift=0.001 if metric == "drift" else 1)
    result = surgery.export_gguf(repository.folder, mixed_base, out, gate=gate)
    dtypes, verdict = result.attempts[0]
    assert dtypes == {GGUF_DOWN: "Q4_0"} and [criterion.metric for criterion in verdict.failed] == [metric]
    assert result.verdict.passed and read_tensors(out)[GGUF_DOWN].tensor_type.name == result.dtypes[GGUF_DOWN] != "Q4_0"


def test_facts_that_the_unchanged_tensors_erase_refuse_the_export(repository, base, out, run):
    perturb_tensors(repository, DOWN)
    record_edit(repository, list_fragile_facts(repository))
    head = repository.head
    code, result = run(surgery, "export", repository.folder, "--gguf", base, "--out", out, "--json")
    assert code == 1 and result["missed"] and result["tensors"] == {GGUF_DOWN: "BF16"}
    assert not any(out.parent.iterdir()) and repository.head == head


def test_file_of_a_slightly_different_model_is_refused(repository, tmp_path, out):
    """The difference is a tenth of the quantisation error, in one matrix."""
    other = ledger.init(tmp_path / "other", repository.folder)
    perturb_tensors(other, KEY, scale=0.001)
    with pytest.raises(surgery.BaseMismatch, match=r"blk\.1\.attn_k"):
        surgery.export_gguf(repository.folder, save_base(other.folder, tmp_path / "other.gguf", "Q4_0"), out)
    assert not out.exists()


def test_file_with_fewer_layers_is_refused(repository, tmp_path, out):
    tensors = {name: values for name, values in convert_tensors(repository.folder).items() if "blk.1" not in name}
    with pytest.raises(surgery.BaseMismatch, match=r"blk\.1"):
        surgery.export_gguf(repository.folder, save_gguf(tensors, tmp_path / "base.gguf", block_count=1), out)


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("blk.0.attn_v.weight", lambda values: values[::-1].copy()),
        ("blk.0.ffn_up.weight", lambda values: 2 * values),
        ("blk.1.ffn_up.weight", lambda values: None),
        ("blk.2.ffn_up.weight", lambda _: np.ones(4, np.float32)),
    ],
)
def test_unknown_layout_or_other_tensors_are_refused(repository, tmp_path, out, name, transform):
    tensors = convert_tensors(repository.folder)
    tensors = {k: v for k, v in (tensors | {name: transform(tensors.get(name))}).items() if v is not None}
    with pytest.raises(surgery.BaseMismatch, match=name):
        surgery.export_gguf(repository.folder, save_base(None, tmp_path / "b.gguf", "Q8_0", tensors=tensors), out)


@pytest.mark.parametrize(
    ("cause", "edit"),
    [
        ("value_head", lambda change, _: change.put("value_head.weight", np.ones(3, np.float32))),
        ("rms_norm_eps", lambda change, config: change.write_file("config.json", config.replace(b"1e-06", b"1e-02"))),
        ("chat template", lambda change, _: change.write_file("chat_template.jinja", tiny.CHAT.encode())),
    ],
)
def test_change_that_the_file_cannot_hold_is_refused(repository, base, out, cause, edit):
    with repository.change("change") as change:
        edit(change, repository.read_file("config.json"))
    with pytest.raises(surgery.Unsupported, match=cause):
        surgery.export_gguf(repository.folder, base, out)
    assert not out.exists()


def test_change_to_a_tensor_whose_layout_is_ambiguous_is_refused(repository, tmp_path, out):
    with repository.change("zero") as change:
        change.write(QUERY, change.read(QUERY) * 0)
        change.write_file("config.json", repository.read_file("config.json") + b"\n")
    base = save_base(repository.folder, tmp_path / "base.gguf", "Q8_0")
    with pytest.raises(surgery.Unsupported, match="attn_q"):
        surgery.export_gguf(repository.folder, base, out, rev=perturb_tensors(repository, QUERY).number)


@pytest.mark.parametrize("dtype", ["F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4"])
def test_rounding_is_told_from_a_small_change(dtype):
    original, noise = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    original[:, ::32] *= 4
    rounded = dequantise_bytes(quantise_values(original, dtype), dtype, (256, 256))
    assert is_rounded_from(original, rounded, dtype) and not is_rounded_from(original + 0.01 * noise, rounded, dtype)


def test_precisions_start_at_the_base_type_or_above_it():
    assert list_precisions("Q4_K", "BF16", 256) == ["Q5_0", "Q8_0", "BF16"]
    assert list_precisions("Q8_0", "F32", 32) == ["Q8_0", "F32"]
    assert list_precisions("F32", "BF16", 3) == ["F32"]
