import pytest
import torch
from safetensors.torch import load_file, save_file

import ledger
from surgery.models.loading import load_model
from surgery.transplant.assembler import assemble
from tests import tiny
from tests.checksums import hash_files

TOKEN_IDS = torch.arange(2, 22)[None]
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def create_repository(tmp_path, model_type="llama", **options):
    return ledger.init(tiny.save_checkpoint(tmp_path / "model", model_type, **options))


def apply_steps(repository, *steps, donor=None, **options):
    return assemble(repository.folder, {"donors": {"d": donor} if donor else {}, "steps": list(steps)}, **options)


def compute_logits(directory):
    return load_model(directory)(TOKEN_IDS, use_cache=False).logits


def read_tensors(directory):
    return {name: value for path in directory.glob("*.safetensors") for name, value in load_file(path).items()}


def assert_refused(repository, named, *steps, error=ledger.UsageError, **options):
    before, head = hash_files(repository.folder), repository.head.digest
    with pytest.raises(error, match=named):
        apply_steps(repository, *steps, **options)
    assert (hash_files(repository.folder), repository.head.digest) == (before, head)


def create_randomized_repository(directory, model_type, extra_tensors=None, **options):
    """A tracked model whose biases and router buffers aren't constant, and the same model in memory."""
    model, generator = tiny.build_model(model_type, **options), torch.Generator().manual_seed(0)
    for name, value in model.state_dict().items():
        if name.endswith(("bias", "per_expert_scale")):
            value.add_(torch.randn(value.shape, generator=generator), alpha=0.1)
    model.save_pretrained(directory)
    tiny.build_tokenizer().save_pretrained(directory)
    if extra_tensors:
        tensors = {name: value.clone() for name, value in read_tensors(directory).items()}
        save_file(tensors | extra_tensors(tensors), directory / "model.safetensors", {"format": "pt"})
    return ledger.init(directory), model


def assert_same_logits(directory, expected_model):
    """Stock transformers loads every weight that it needs from `directory`, and computes `expected_model`'s logits."""
    model, report = type(expected_model).from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"]
    logits, expected = (item(TOKEN_IDS, use_cache=False).logits for item in (model, expected_model))
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
