import json
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import save_file
from torch.testing import assert_close

import ledger
import surgery
from surgery.models.loading import load_model, load_tokenizer
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.merging.adapters.reference import merge_with_peft, save_adapter
from tests.surgery.transplant.helpers import EMBEDDING, UP, apply_steps, read_tensors

NORM = "model.norm.weight"


@pytest.fixture
def base(originals):
    return originals[0]


def list_models(*directories, **parameters):
    return [
        {"model": directory, "parameters": {name: values[index] for name, values in parameters.items()}}
        for index, directory in enumerate(directories)
    ]


def create_average(*directories, **keys):
    return {"merge_method": "linear", "models": list_models(*directories), "parameters": {"weight": 1}} | keys


def create_slice(*sources, **keys):
    return {"sources": [{"model": model, "layer_range": layers} for model, layers in sources], **keys}


def rewrite_tensors(source, target, changes):
    """A copy of a model with some tensors replaced, or removed by None."""
    tensors = {name: value.clone() for name, value in (read_tensors(source) | changes).items() if value is not None}
    save_file(tensors, shutil.copytree(source, target) / "model.safetensors", {"format": "pt"})
    return target


def save_with_tokens(directory, tokens, seed):
    tokenizer = tiny.build_tokenizer(chat=True)
    tokenizer.add_tokens(tokens)
    tiny.save_checkpoint(directory, seed=seed, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(directory)
    return directory


def test_new_directory_follows_filters_and_gradients_and_is_verified(base, donor, tmp_path):
    weight = [{"filter": "mlp", "value": [0, 1]}, {"value": 0.25}]
    config = {"merge_method": "task_arithmetic", "base_model": base, "models": list_models(donor, weight=[weight])}
    result = surgery.merge(tmp_path / "new", config)
    first, second = read_tensors(base), read_tensors(donor)
    for name, value in read_tensors(tmp_path / "new").items():
        assert_close(value, first[name].lerp(second[name], int(name.split(".")[2]) / 3 if "mlp" in name else 0.25))
    assert {entry.name.rpartition(".mlp")[0] for entry in result.tensors if entry.provenance == "certified"} == {
        "model.layers.0"
    }
    assert result.record.details["parents"] == ["donor", "host"] and str(base.parent) not in json.dumps(
        result.record.to_json()
    )
    repository = ledger.open(tmp_path / "new")
    assert [parent.origin for parent in repository.blame(UP)[0].parents] == ["host", "donor"]
    deep = repository.verify(donors=[base, donor]).require().deep
    assert (deep["certificates"], deep["recomputed"], deep["unchecked"]) == (3, 35, [])
    assert {entry["needs"] for entry in repository.verify(donors=[base]).deep["unchecked"]} == {"donor"}
    load_model(tmp_path / "new")


def test_tracked_directory_is_changed_and_rolls_back(repository, donor):
    before = hash_files(repository.folder)
    config = {"merge_method": "dare_ties", "base_model": f"{repository.folder}@0", "out_dtype": "bfloat16"}
    config["models"] = list_models(donor, weight=[0.5], density=[0.5])
    predicted = surgery.merge(repository.folder, config, dry_run=True)
    assert hash_files(repository.folder) == before
    result = surgery.merge(repository.folder, config)
    assert (result.record.kind, result.config) == ("merge", {"dtype": "bfloat16"}) and predicted.count("measured") == 38
    assert repository.blame(UP)[0].parents[0].origin == 0
    assert repository.verify(donors=[donor]).require().deep["recomputed"] == 38
    assert surgery.merge(repository.folder, config).record is None
    assert surgery.merge(repository.folder, config, seed=1).record.number == 2
    repository.rollback(0)
    assert hash_files(repository.folder) == before


def test_tracked_directory_of_another_architecture_takes_the_results_files(base, donor, tmp_path):
    directory = tiny.save_checkpoint(tmp_path / "gpt2", "gpt2", shard="100KB")
    for name in (kept := ("LICENSE", "train.py", "run_config.json")):
        (directory / name).write_text("{}")
    (directory / "chat_template.jinja").write_text("stale")
    ledger.init(directory)
    surgery.merge(directory, create_average(base, donor))
    assert_close(load_model(directory).get_parameter(UP), (read_tensors(base)[UP] + read_tensors(donor)[UP]) / 2)
    assert all((directory / name).exists() for name in kept) and not (directory / "chat_template.jinja").exists()


def test_passthrough_slices_are_certified_and_take_their_ends_from_the_outer_slices(base, donor, tmp_path):
    other = rewrite_tensors(donor, tmp_path / "other", {NORM: torch.full([64], 2.0)})
    slices = [create_slice((base, [0, 3])), create_slice((other, [1, 4]))]
    result = surgery.merge(tmp_path / "new", {"merge_method": "passthrough", "slices": slices, "dtype": "float32"})
    assert result.count("certified") == len(result.tensors) == 6 * 9 + 2 and result.config == {"num_hidden_layers": 6}
    merged = load_model(tmp_path / "new").state_dict()
    for name, source, source_name in (
        (EMBEDDING, base, EMBEDDING),
        (NORM, other, NORM),
        (UP.replace("1", "3"), other, UP),
    ):
        assert torch.equal(merged[name], read_tensors(source)[source_name])


def test_inner_slice_may_have_another_vocabulary_and_head(base, tmp_path):
    other = tiny.save_checkpoint(tmp_path / "other", tie_word_embeddings=False)
    (other / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"x": 0}}}))
    slices = [create_slice((model, [layer, layer + 1])) for layer, model in enumerate((base, other, base))]
    assert surgery.merge(tmp_path / "new", {"merge_method": "passthrough", "slices": slices}).config == {
        "num_hidden_layers": 3
    }


def test_each_slice_has_its_own_base_parameters_and_gradient(base, donor, tmp_path):
    slices = [
        create_slice((donor, [1, 4]), (base, [0, 3])),
        create_slice((base, [2, 3]), (donor, [3, 4]), base_model=donor, parameters={"weight": [0.9, 0.2]}),
    ]
    config = {"merge_method": "task_arithmetic", "base_model": base, "slices": slices, "parameters": {"weight": [0, 1]}}
    surgery.merge(tmp_path / "new", config)
    merged, first, second = (
        [read_tensors(directory)[UP.replace("1", str(layer))] for layer in range(4)]
        for directory in (tmp_path / "new", base, donor)
    )
    assert_close(merged, [first[0], first[1].lerp(second[2], 0.5), second[3], second[3].lerp(first[2], 0.2)])


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "mamba", "gemma3"])
def test_any_architecture_is_merged_by_stored_name(tmp_path, model_type):
    first, second = (tiny.save_checkpoint(tmp_path / str(n), model_type, seed=n, shard="100KB") for n in range(2))
    surgery.merge(tmp_path / "new", create_average(first, second))
    others = read_tensors(second)
    assert_close(
        read_tensors(tmp_path / "new"),
        {name: (value + others[name]) / 2 for name, value in read_tensors(first).items()},
    )
    load_model(tmp_path / "new")


def test_tensors_that_transformers_drops_and_equal_integers_survive(base, donor, tmp_path):
    kept = {"mtp.fc.weight": torch.ones(2, 2), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}
    first = rewrite_tensors(base, tmp_path / "first", kept | {"model.steps": torch.arange(3)})
    second = rewrite_tensors(donor, tmp_path / "second", {"model.steps": torch.arange(3)})
    result = surgery.merge(tmp_path / "new", create_average(first, second))
    assert {entry.name for entry in result.tensors if entry.provenance == "certified"} == {*kept, "model.steps"}


def test_dtype_rounds_the_inputs_and_mixed_dtypes_are_promoted(base, donor, tmp_path):
    surgery.merge(tmp_path / "rounded", create_average(base, donor, dtype="bfloat16", out_dtype="float32"))
    expected = sum(read_tensors(directory)[UP].bfloat16().float() for directory in (base, donor)) / 2
    assert torch.equal(read_tensors(tmp_path / "rounded")[UP], expected)
    halves = [
        tiny.save_checkpoint(tmp_path / str(n), dtype=dtype) for n, dtype in enumerate((torch.half, torch.bfloat16))
    ]
    assert surgery.merge(tmp_path / "promoted", create_average(*halves)).config == {"dtype": "float32"}


def test_parent_with_its_own_head_unties_the_result(base, tmp_path):
    untied = tiny.save_checkpoint(tmp_path / "untied", tie_word_embeddings=False, seed=1)
    surgery.merge(tmp_path / "new", create_average(base, untied))
    expected = (read_tensors(base)[EMBEDDING] + read_tensors(untied)["lm_head.weight"]) / 2
    assert_close(load_model(tmp_path / "new").lm_head.weight, expected)


def test_union_of_vocabularies_merges_rows_by_token(base, tmp_path):
    first = save_with_tokens(tmp_path / "first", ["<a>", "<both>", "<forced>"], 1)
    second = save_with_tokens(tmp_path / "second", ["<forced>", "<b>", "<both>"], 2)
    tokens = {
        "<forced>": {"source": second, "force": True},
        "<zero>": {"source": {"kind": "zero"}},
        "<copy>": {"source": {"kind": "model_token", "model": first, "token": "<a>"}},
    }
    tokenizer = {"source": "union", "tokens": tokens, "pad_to_multiple_of": 64}
    result = surgery.merge(
        tmp_path / "new", create_average(base, first, second, tokenizer=tokenizer, chat_template="auto")
    )
    own, a, b, merged = (
        dict(zip(load_tokenizer(path).convert_ids_to_tokens(range(len(rows))), rows, strict=True))
        for path in (base, first, second, tmp_path / "new")
        for rows in [read_tensors(path)[EMBEDDING]]
    )
    assert_close(merged["<s>"], (own["<s>"] + a["<s>"] + b["<s>"]) / 3)
    assert_close(merged["<both>"], (a["<both>"] + b["<both>"]) / 2)
    actual = [merged[token] for token in ("<a>", "<b>", "<forced>", "<copy>", "<zero>")]
    assert_close(actual, [a["<a>"], b["<b>"], b["<forced>"], a["<a>"], torch.zeros(64)])
    assert_close(merged.pop(None), torch.stack(list(merged.values())).mean(0))  # The padding.
    assert load_model(tmp_path / "new").config.vocab_size == 512 and str(tmp_path) not in json.dumps(
        result.record.to_json()
    )
    assert load_tokenizer(tmp_path / "new").chat_template == tiny.CHAT
    assert ledger.verify(tmp_path / "new", donors=[base, first, second]).require().deep["recomputed"] == 38


def test_reordered_vocabulary_needs_a_tokenizer_source_and_special_ids_follow(base, tmp_path):
    rows = read_tensors(base)[EMBEDDING]
    swapped = rewrite_tensors(base, tmp_path / "swapped", {EMBEDDING: torch.cat([rows[[1, 0]], rows[2:]])})
    fields = json.loads((swapped / "tokenizer.json").read_text())
    fields["model"]["vocab"] |= {"<s>": 1, "</s>": 0}
    fields["added_tokens"] = [token | {"id": 1 - token["id"]} for token in reversed(fields["added_tokens"])]
    (swapped / "tokenizer.json").write_text(json.dumps(fields))
    with pytest.raises(ledger.UsageError, match="'<s>' in host and '</s>' in swapped"):
        surgery.merge(tmp_path / "new", create_average(base, swapped))
    result = surgery.merge(tmp_path / "new", create_average(base, swapped, tokenizer_source=swapped))
    assert_close(read_tensors(tmp_path / "new")[EMBEDDING], read_tensors(swapped)[EMBEDDING])
    assert result.config == {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}


def test_renamed_reserved_token_needs_no_tokenizer_source(tmp_path):
    first, second = (save_with_tokens(tmp_path / name, [f"<{name}>"], 0) for name in ("reserved", "tool"))
    surgery.merge(tmp_path / "new", create_average(first, second))
    assert "<reserved>" in load_tokenizer(tmp_path / "new").get_vocab()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({UP: None}, f"other .* {UP}"),
        ({"model.extra.weight": torch.ones(1)}, "model.extra.weight"),
        ({UP: torch.ones(3, 64)}, r"\[192, 64\] .* \[3, 64\]"),
        ({EMBEDDING: torch.ones(500, 64)}, "500 in other"),
        ({UP: torch.ones(192, 64, dtype=torch.int8)}, "I8"),
    ],
)
def test_incompatible_parent_is_refused(base, donor, tmp_path, changes, named):
    with pytest.raises(ledger.UsageError, match=named):
        surgery.merge(tmp_path / "new", create_average(base, rewrite_tensors(donor, tmp_path / "other", changes)))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"merge_method": "ram"}, "`ram`"),
        ({"merge_method": "ties"}, "`base_model`"),
        ({"merge_method": "passthrough", "parameters": None}, "1 model, not 2"),
        ({"parameters": None}, "`weight`"),
        ({"parameters": {"weight": 0}}, r"\[0.0, 0.0\]"),
        ({"parameters": {"weight": [{"filter": "MLP", "value": 2}, {"value": 1}]}}, "'MLP'"),
        ({"dtype": "int8"}, "int8"),
        ({"base_model": "./absent"}, "./absent"),
    ],
)
def test_invalid_merge_is_refused(base, donor, tmp_path, keys, named):
    with pytest.raises(ledger.UsageError, match=named):
        surgery.merge(tmp_path / "new", create_average(base, donor) | keys)


@pytest.mark.parametrize(("layers", "named"), [([0, 5], r"\[0, 5\]"), ([2, 2], r"\[2, 2\]"), ([0, 3], r"\[2, 3\]")])
def test_invalid_layer_range_is_refused(base, donor, tmp_path, layers, named):
    config = create_average(slices=[create_slice((base, [0, 2]), (donor, layers))])
    with pytest.raises(ledger.UsageError, match=rf"slices\[0\].*{named}"):
        surgery.merge(tmp_path / "new", config)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=["lora", "untied head"])
def test_model_plus_adapter_is_a_parent_and_is_verified(base, donor, tmp_path, options):
    adapter = save_adapter(base, tmp_path / "lora", **options)
    result = surgery.merge(tmp_path / "new", create_average(donor, f"{base}+{adapter}"))
    folded, other = merge_with_peft(base, adapter).state_dict(), load_model(donor).state_dict()
    assert_close(load_model(tmp_path / "new").state_dict(), {name: (folded[name] + other[name]) / 2 for name in other})
    assert result.record.details["merge"]["models"][1]["model"] == "host+lora"
    assert ledger.verify(tmp_path / "new", donors=[base, donor, adapter]).require().deep["unchecked"] == []
    assert {entry["needs"] for entry in ledger.verify(tmp_path / "new", donors=[base, donor]).deep["unchecked"]} == {
        "lora"
    }


def test_unmet_condition_and_overflow_change_nothing(repository, donor):
    before, config = hash_files(repository.folder), create_average(repository.folder, donor)
    with pytest.raises(ledger.Refused, match="kl < 1e-06"):
        surgery.merge(repository.folder, config, require=["kl < 1e-6"])
    with pytest.raises(ledger.Refused, match="F16"):
        surgery.merge(
            repository.folder, config | {"dtype": "float16", "parameters": {"weight": 1e6, "normalize": False}}
        )
    assert hash_files(repository.folder) == before
    assert surgery.merge(repository.folder, config, require=["kl < 10"]).record.details["figures"]["kl"] > 1e-6


def test_parent_that_changes_is_refused(repository, donor, tmp_path):
    other = shutil.copytree(donor, tmp_path / "other")
    plan = surgery.plan_merge(repository.folder, create_average(repository.folder, other))
    tiny.save_checkpoint(other, seed=2)
    with pytest.raises(ledger.IntegrityError), repository.change(plan.message) as change:
        plan.stage(change)
    ledger.init(other)
    tiny.save_checkpoint(other, seed=3)
    with pytest.raises(ledger.IntegrityError):
        surgery.merge(tmp_path / "new", create_average(donor, other))


def test_merge_step_equals_the_config_and_composes_with_other_steps(repository, base, donor, tmp_path):
    parameters = {"weight": [0.2, 0.8], "density": 0.5}
    config = {"merge_method": "della", "base_model": base, "models": list_models(donor), "parameters": parameters}
    surgery.merge(tmp_path / "new", config, seed=3)
    step = {"op": "della", "models": ["d"], "parameters": parameters, "tensors": "*.mlp.*", "seed": 3}
    apply_steps(repository, step, {"op": "permute", "layers": 1, "order": "191-0"}, donor=donor)
    assert torch.equal(read_tensors(repository.folder)[UP], read_tensors(tmp_path / "new")[UP].flip(0))
    assert repository.verify(donors=[donor]).require().deep["recomputed"] == 12


def test_command_resolves_paths_from_the_config_and_imports_no_torch(base, donor, tmp_path, run):
    (config := base.parent / "merge.yml").write_text(yaml.safe_dump(create_average(base.name, donor.name)))
    script = "import sys, surgery.cli\ntry: surgery.cli.main()\nfinally: assert 'torch' not in sys.modules"
    arguments = ["merge", tmp_path / "new", "--config", config, "--device", "cpu", "--json"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["measured"] == 38
    assert "linear(host, donor)" in run(ledger, "blame", tmp_path / "new", UP)[1]
    for options in ([], ["--config", config, "--scale", "2"], ["--adapter", "x", "--seed", "1"]):
        assert run(surgery, "merge", tmp_path / "new", *options)[0] == 2
