"""The entries that need another form of the model: a GGUF file, or a mixture of experts."""

import functools

import gguf
import torch
import transformers

import ledger
import scanner
import surgery
from benchmarks.breadth.entries import Entry


def write_base_gguf(repository, path, layer_count):
    """Revision 0 of a Llama model, with its matrices in Q8_0."""
    name_map, writer = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layer_count), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layer_count)
    for name in repository.tensors(0):
        values = repository.read(name, rev=0).astype("f4")
        dtype = gguf.GGMLQuantizationType["Q8_0" if values.ndim == 2 else "F32"]
        writer.add_tensor(name_map.get_name(name, (".weight",)), gguf.quantize(values, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def create_export_entry(repository, scratch, layer_count, restore_edited):
    base, output = scratch / "base.gguf", scratch / "edited.gguf"
    write_base = functools.cache(lambda: write_base_gguf(repository, base, layer_count))

    def remove_output():
        """Returns the digest of its tensors. Its metadata names the head, which each export advances."""
        digest = ledger.compute_sha256(b"".join(tensor.data.tobytes() for tensor in gguf.GGUFReader(output).tensors))
        output.unlink()
        return digest

    return Entry(
        "surgery export",
        f"surgery export {repository.folder} --gguf {base} --out {output}",
        lambda: surgery.export_gguf(repository.folder, base, output),
        setup=lambda: (write_base(), restore_edited()),
        teardown=remove_output,
    )


def create_experts_entry(scratch, tokenizer, windows, text_options):
    """The model is a Mixtral of 4 layers and 8 experts, with random weights."""
    directory = scratch / "experts"

    @functools.cache
    def open_model():
        torch.manual_seed(0)
        config = transformers.MixtralConfig(
            vocab_size=len(tokenizer), hidden_size=512, intermediate_size=1024, num_hidden_layers=4
        )
        transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return surgery.open(ledger.init(directory).folder)

    command = f"scanner experts {directory} {text_options}"
    return Entry("scanner experts", command, lambda: scanner.experts(open_model(), windows), setup=open_model)
