import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ledger
import surgery
from surgery.architectures.families import Trait, list_model_types
from surgery.models.loading import load_model
from surgery.transplant.assembler import assemble
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.transplant.helpers import (
    EMBEDDING,
    TOKEN_IDS,
    UP,
    apply_steps,
    assert_refused,
    compute_logits,
    create_repository,
    read_tensors,
)


@pytest.mark.parametrize(("op", "part"), [("layer", ""), ("ffn", "mlp."), ("attention", "self_attn.")])
def test_block_is_certified_and_rolls_back_to_identical_files(repository, donor, op, part):
    before, old = hash_files(repository.folder), read_tensors(repository.folder)
    result = apply_steps(repository, {"op": op, "from": "d", "layers": 1, "to": 2}, donor=donor)
    donor_tensors = read_tensors(donor)
    for name, value in read_tensors(repository.folder).items():
        moved = name.startswith(f"model.layers.2.{part}")
        assert torch.equal(value, donor_tensors[name.replace(".2.", ".1.")] if moved else old[name])
    assert result.record.tensors and all(change.certificate for change in result.record.tensors)
    assert repository.verify(deep=True, donors=[donor]).deep["certificates"] == result.count("certified")
    repository.rollback()
    assert hash_files(repository.folder) == before


@pytest.mark.parametrize("thin", [False, True])
def test_layers_swap_in_one_step(originals, tmp_path, thin):
    repository = ledger.init(tmp_path / "host", originals[0], thin=thin)
    old = repository.tensors()
    apply_steps(repository, {"op": "Layer", "layers": range(2), "to": np.array([1, 0])})
    other = UP.replace(".1.", ".0.")
    assert (repository.tensors()[UP].sha256, repository.tensors()[other].sha256) == (old[other].sha256, old[UP].sha256)
    repository.rollback()
    assert hash_files(repository.folder) == hash_files(originals[0]) and repository.verify(deep=True).ok


def test_copy_by_pattern_can_rename_and_a_repeat_records_nothing(repository, donor):
    step = {"op": "copy", "from": "d", "tensors": "model.layers.3.mlp.*", "to": "model.layers.1.mlp.*"}
    assert apply_steps(repository, step, donor=donor).count("certified") == 3
    assert torch.equal(read_tensors(repository.folder)[UP], read_tensors(donor)[UP.replace(".1.", ".3.")])
    again = apply_steps(repository, step, donor=donor)
    assert (again.record, again.count("already_equal"), repository.head.number) == (None, 3, 1)


def test_an_earlier_revision_is_a_donor(repository):
    first = repository.tensors()[UP]
    apply_steps(repository, {"op": "zero", "tensors": UP})
    result = apply_steps(repository, {"op": "copy", "from": "d", "tensors": UP}, donor={"rev": 0})
    assert repository.tensors()[UP] == first
    assert result.record.tensors[0].certificate["parts"][0]["source"]["revision"] == 0


@pytest.mark.parametrize("model_type", [*list_model_types(Trait.UNIFORM_LAYERS), "gemma2", "mamba", "bamba"])
def test_restacked_model_computes_what_its_layers_do(tmp_path, model_type):
    repository = create_repository(tmp_path, model_type, shard="100KB")
    order = [1, 1, 3, 0, 2]
    result = apply_steps(repository, {"op": "stack", "layers": [1, 1, "3,0", 2]})
    assert result.count("measured") == 0
    original, restacked = tiny.build_model(model_type), load_model(repository.folder)
    blocks = [next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)) for model in (original, restacked)]
    assert len(blocks[1]) == 5
    for block, source in zip(blocks[1], order, strict=True):
        torch.testing.assert_close(block.state_dict(), blocks[0][source].state_dict(), rtol=0, atol=0)
    if layer_types := getattr(original.config, "layer_types", None):
        assert restacked.config.layer_types == [layer_types[source] for source in order]
    apply_steps(repository, {"op": "drop_layers", "layers": 0}, {"op": "stack", "layers": [2, 0, 3, 1]})
    assert torch.equal(compute_logits(repository.folder), original(TOKEN_IDS, use_cache=False).logits)
    assert repository.verify(deep=True).ok


@pytest.mark.parametrize("shard", ["1GB", "100KB"])
@pytest.mark.parametrize("thin", [False, True])
def test_new_directory_from_two_models(tmp_path, donor, shard, thin):
    base = tiny.save_checkpoint(tmp_path / "base", shard=shard)
    (base / "pytorch_model.bin").write_bytes(b"the old weights")
    recipe = {"donors": {"d": donor}, "steps": [{"op": "stack", "layers": ["0-2", "d:1-3"]}]}
    result = assemble(tmp_path / "new", recipe, source=base, thin=thin)
    model = load_model(tmp_path / "new")
    assert torch.equal(model.model.layers[3].mlp.up_proj.weight, read_tensors(donor)[UP])
    assert model.lm_head.weight is model.model.embed_tokens.weight and "lm_head.weight" not in read_tensors(
        tmp_path / "new"
    )
    assert not (tmp_path / "new/pytorch_model.bin").exists()
    assert result.config == {"num_hidden_layers": 6} and str(tmp_path) not in json.dumps(result.record.to_json())
    report = ledger.verify(tmp_path / "new", deep=True, donors=[base, donor])
    assert report.ok and report.deep["certificates"] == result.count("certified") == 6 * 9 + 2


def test_new_values_are_measured(repository, donor):
    old, donor_tensors = read_tensors(repository.folder), read_tensors(donor)
    gate, down = UP.replace("up_", "gate_"), UP.replace("up_", "down_")
    steps = [
        {"op": "interpolate", "from": "d", "tensors": UP, "weight": 0.25},
        {"op": "noise", "tensors": gate, "std": 0.5, "seed": 1},
        {"op": "zero", "tensors": down},
    ]
    result = apply_steps(repository, *steps, donor=donor)
    new = read_tensors(repository.folder)
    torch.testing.assert_close(new[UP], 0.75 * old[UP] + 0.25 * donor_tensors[UP])
    assert (new[gate] - old[gate]).std() == pytest.approx(0.5, rel=0.05) and not new[down].any()
    for entry in result.tensors:
        assert entry.provenance == "measured"
        assert entry.drift["l2"] == pytest.approx(float((new[entry.name] - old[entry.name]).norm()), rel=1e-5)
    assert [operand["origin"] for operand in result.record.details["made"][UP]["inputs"]][1] == "donor"
    for seed, same in ((1, True), (2, False)):
        repository.rollback(0)
        apply_steps(repository, steps[1] | {"seed": seed})
        assert torch.equal(read_tensors(repository.folder)[gate], new[gate]) == same


@pytest.mark.parametrize(
    "keys",
    [{"layers": 3, "to": 1, "tensors": "*.mlp.*"}, {"tensors": "model.layers.3.mlp.*", "to": "model.layers.1.mlp.*"}],
)
def test_interpolation_between_layers_and_scaling(repository, keys):
    old = {name: value.clone() for name, value in read_tensors(repository.folder).items()}
    steps = {"op": "interpolate", "weight": 0.25, **keys}, {"op": "scale", "tensors": UP, "factor": -2}
    assert apply_steps(repository, *steps).count("measured") == 3
    for name, value in read_tensors(repository.folder).items():
        expected = old[name].lerp(old[name.replace(".1.mlp", ".3.mlp")], 0.25)
        torch.testing.assert_close(value, expected * (-2 if name == UP else 1))


def test_permuted_noise_has_no_certificate(repository):
    result = apply_steps(
        repository, {"op": "noise", "tensors": UP, "std": 1e-6}, {"op": "permute", "layers": 1, "order": "191-0"}
    )
    assert (result.count("measured"), result.count("certified")) == (1, 2)
    np.testing.assert_allclose(repository.read(UP), repository.read(UP, 0)[::-1], atol=1e-5)


def test_cast_rounds_as_torch_does_and_the_config_follows(repository):
    old = {name: value.bfloat16() for name, value in read_tensors(repository.folder).items()}
    result = apply_steps(repository, {"op": "cast", "dtype": "bfloat16"})
    torch.testing.assert_close(read_tensors(repository.folder), old, rtol=0, atol=0)
    assert result.config == {"dtype": "bfloat16"} and result.count("measured") == len(old)


def test_overflow_is_refused(repository):
    steps = {"op": "noise", "tensors": UP, "std": 1e6}, {"op": "cast", "dtype": "float16"}
    assert_refused(repository, UP, *steps, error=ledger.Refused)
    assert_refused(repository, UP, *steps, error=ledger.Refused, dry_run=True)


def test_another_dtype_needs_a_cast_which_is_not_certified(repository, tmp_path):
    other = tiny.save_checkpoint(tmp_path / "other", dtype=torch.bfloat16, seed=1)
    step = {"op": "ffn", "from": "d", "layers": 1}
    assert_refused(repository, "F32 .* BF16", step, donor=other)
    assert apply_steps(repository, step | {"cast": True}, donor=other).count("measured") == 3


@pytest.mark.parametrize(
    ("options", "step", "named"),
    [
        ({"intermediate_size": 96}, {"op": "layer", "layers": 1}, r"\[64, 192\].*\[64, 96\]"),
        ({"mlp_bias": True}, {"op": "ffn", "layers": 1}, "mlp.down_proj.bias"),
        ({"num_hidden_layers": 2}, {"op": "copy", "tensors": "*"}, "model.layers.2"),
        ({"tie_word_embeddings": False}, {"op": "copy", "tensors": "*"}, f'to = "{EMBEDDING}"'),
        ({"tie_word_embeddings": False}, {"op": "copy", "tensors": EMBEDDING}, f'to = "{EMBEDDING}"'),
        (
            {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
            {"op": "layer", "layers": 1},
            "4 heads .* 2",
        ),
        ({"hidden_size": 32}, {"op": "scatter", "layers": 1, "neurons": 0}, "neurons of other"),
    ],
)
def test_donor_that_is_incompatible_is_refused(repository, tmp_path, options, step, named):
    other = tiny.save_checkpoint(tmp_path / "other", **options)
    assert_refused(repository, named, {"op": "zero", "tensors": "*.0.*"}, step | {"from": "d"}, donor=other)


@pytest.mark.parametrize(
    ("step", "named"),
    [
        ({"op": "copy", "tensors": "model.layer.*"}, r"model\.layer\.\*"),
        ({"op": "zero", "tensors": "lm_head.weight"}, EMBEDDING),
        ({"op": "layer", "layers": "2-999999999"}, "999999999"),
        ({"op": "layer", "layers": [0, 1], "to": [2, 2]}, r"`to` .* \[2, 2\]"),
        ({"op": "layer", "layers": 0, "from": "x"}, "'x'"),
        ({"op": "layer", "layer": 0}, "`layer` .* step 1"),
        ({"op": "merge"}, "'merge' .* copy, layer"),
        ({"op": "noise", "tensors": "*", "std": float("nan")}, "step 1, std"),
        ({"op": "drop_layers", "layers": "0-3"}, "0 layers"),
        ({"op": "drop_neurons", "layers": 1, "neurons": 0}, "192 .* 191"),
        ({"op": "permute", "layers": 1, "order": [1, 0]}, "`order` .* 2 "),
        ({"op": "permute", "seed": 0, "only": ["*up_proj*", "*dwon*"]}, "dwon.*`only`"),
        ({"op": "drop_neurons", "table": "~no-such-user/table.csv"}, "no-such-user/table.csv"),
        ({"op": "cast", "dtype": "int8"}, "int8"),
        ({"op": "permute", "seed": 0, "experts": "routed"}, "routed experts"),
        ({"op": "drop_experts", "experts": 0}, "routed experts"),
        ({"op": "scale", "tensors": UP, "factor": float("inf")}, "step 1, factor"),
        ({"op": "interpolate", "layers": 1, "weight": 0.5}, "`from` or `to`"),
        ({"op": "interpolate", "tensors": UP, "to": 2, "weight": 0.5}, "`layers`"),
        ({"op": "interpolate", "layers": 1, "to": 2, "tensors": EMBEDDING, "weight": 0.5}, EMBEDDING),
    ],
)
def test_invalid_step_is_named(repository, step, named):
    assert_refused(repository, named, step)


@pytest.mark.parametrize(
    "step",
    [
        {"op": "permute", "layers": 1, "order": [0, "0-190"]},
        {"op": "scatter", "layers": 1, "neurons": 3, "at": 4},
        {"op": "scatter", "layers": 0, "to": 1, "neurons": [3, 4], "at": [5, 5]},
    ],
)
def test_map_that_is_not_one_to_one_is_refused(repository, step):
    assert_refused(repository, step["op"], step, error=ledger.ProvenanceError)


def test_copied_expert_is_certified_and_zeroed_router_is_measured(tmp_path):
    repository, moe = create_repository(tmp_path, "mixtral"), "model.layers.1.block_sparse_moe"
    copy = {"op": "copy", "tensors": f"{moe}.experts.0.*", "to": f"{moe}.experts.3.*"}
    record = apply_steps(
        repository, copy, {"op": "zero", "tensors": f"{moe}.gate.weight"}, message="function-preserving"
    ).record
    is_certified = {change.name.removeprefix(moe): bool(change.certificate) for change in record.tensors}
    assert is_certified == {".gate.weight": False} | {f".experts.3.w{n}.weight": True for n in (1, 2, 3)}
    assert repository.verify(deep=True).ok


def test_new_directory_from_a_revision_and_not_inside_its_source(repository, tmp_path):
    apply_steps(repository, {"op": "drop_layers", "layers": 0})
    assemble(tmp_path / "new", {}, source=repository.folder, rev=0)
    assert ledger.open(tmp_path / "new").state().fingerprint() == repository.state(0).fingerprint()
    assert ledger.verify(tmp_path / "new", deep=True, donors=[repository.folder]).deep["certificates"] == 38
    for directory, named in ((repository.folder / "inside", "inside"), (tmp_path / "new", "new")):
        with pytest.raises(ledger.UsageError, match=named):
            assemble(directory, {}, source=repository.folder)


def test_new_directory_is_not_put_inside_a_tracked_donor(repository, donor):
    recipe = {"donors": {"d": repository.folder}, "steps": [{"op": "ffn", "from": "d", "layers": 0}]}
    with pytest.raises(ledger.UsageError, match="inside"):
        assemble(repository.folder / "inside", recipe, source=donor)


def test_layers_that_the_config_would_not_follow_are_refused(tmp_path):
    sizes = {"head_dim": 16, "global_head_dim": 16, "intermediate_size": 32, "hidden_size_per_layer_input": 0}
    sizes |= {"num_kv_shared_layers": 0}
    # Its last layer has full attention, whatever the config says.
    repository = create_repository(tmp_path, "gemma4_text", **sizes)
    assert_refused(repository, "layer_types", {"op": "drop_layers", "layers": 3})


def test_layers_are_not_restacked_under_a_graft(repository, donor, tmp_path):
    surgery.Graft([1], donor)(surgery.open(repository.folder))
    assert_refused(repository, "graft", {"op": "stack", "layers": [1, 0, 2, 3]})
    assemble(tmp_path / "new", {"steps": [{"op": "drop_layers", "layers": 0}]}, source=repository.folder)
    assert not (tmp_path / "new/grafts").exists() and ledger.verify(tmp_path / "new").ok


def test_model_without_an_ffn_has_no_neurons(tmp_path):
    assert_refused(create_repository(tmp_path, "mamba"), "MambaForCausalLM", {"op": "permute", "seed": 0})


def test_other_vocabulary_is_refused_only_where_it_matters(repository, donor, tmp_path):
    other = shutil.copytree(donor, tmp_path / "other")
    fields = json.loads((other / "tokenizer.json").read_text())
    vocabulary = fields["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(fields))
    assert_refused(repository, "'a' .* 'b'", {"op": "copy", "from": "d", "tensors": EMBEDDING}, donor=other)
    assert apply_steps(repository, {"op": "ffn", "from": "d", "layers": 0}, donor=other).count("certified") == 3


def test_vocabulary_is_checked_for_a_head_of_any_name(tmp_path):
    tokenizer = tiny.build_tokenizer()
    repository, other = create_repository(tmp_path, "rwkv"), tiny.save_checkpoint(tmp_path / "other", "rwkv", seed=1)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    assert_refused(repository, "<new>", {"op": "copy", "from": "d", "tensors": "head.weight"}, donor=other)


def test_to_says_which_matrix_of_an_untied_donor_is_both(repository, tmp_path):
    other = tiny.save_checkpoint(tmp_path / "other", tie_word_embeddings=False, seed=1)
    apply_steps(repository, {"op": "copy", "from": "d", "tensors": "lm_head.weight", "to": EMBEDDING}, donor=other)
    assert torch.equal(load_model(repository.folder).lm_head.weight, read_tensors(other)["lm_head.weight"])


def test_tied_head_that_is_stored_follows_the_embedding(tmp_path, donor):
    directory = tiny.save_checkpoint(tmp_path / "both")
    tensors = {name: value.clone() for name, value in read_tensors(directory).items()}
    save_file(
        tensors | {"lm_head.weight": tensors[EMBEDDING].clone()}, directory / "model.safetensors", {"format": "pt"}
    )
    repository = ledger.init(directory)
    apply_steps(repository, {"op": "noise", "tensors": "*", "std": 0.1})
    assert (
        repository.tensors()["lm_head.weight"].sha256
        == repository.tensors()[EMBEDDING].sha256
        != repository.tensors(0)[EMBEDDING].sha256
    )
    assert repository.verify().ok


def test_tied_donor_gives_its_embedding_to_the_head_too(tmp_path, donor):
    repository = create_repository(tmp_path, tie_word_embeddings=False)
    apply_steps(repository, {"op": "copy", "from": "d", "tensors": "*"}, donor=donor)
    assert torch.equal(compute_logits(repository.folder), compute_logits(donor)) and repository.verify().ok


@pytest.mark.parametrize("unprefixed", ["model", "other"])
def test_gpt2_names_with_and_without_their_prefix(tmp_path, unprefixed):
    model, other = (
        tiny.save_checkpoint(tmp_path / "model", "gpt2"),
        tiny.save_checkpoint(tmp_path / "other", "gpt2", seed=1),
    )
    tensors = {
        name.removeprefix("transformer."): value.clone() for name, value in read_tensors(tmp_path / unprefixed).items()
    }
    save_file(
        tensors | {"h.0.attn.bias": torch.ones(4, 4)}, tmp_path / unprefixed / "model.safetensors", {"format": "pt"}
    )
    repository = ledger.init(model)
    apply_steps(repository, {"op": "copy", "from": "d", "tensors": "*"}, donor=other)
    assert (
        torch.equal(compute_logits(model), compute_logits(other))
        and repository.tensors().keys() == repository.tensors(0).keys()
    )
    assert repository.verify(deep=True, donors=[other]).ok
