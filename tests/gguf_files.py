"""GGUF files that the `gguf` package writes and reads, with none of the project's code."""

import gguf


def save_gguf(tensors, path, dtypes=None, architecture="llama", alignment=None, block_count=1, **writer_options):
    """`dtypes` maps names to the types to quantise to. uint8 values are taken as that type's bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "", "層"])
    writer.add_array("tokenizer.ggml.scores", [0.5, 1.5, 2.5])
    writer.add_block_count(block_count)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, values in tensors.items():
        dtype = gguf.GGMLQuantizationType[dtypes[name]] if name in (dtypes or {}) else None
        is_encoded = dtype is None or values.dtype == "uint8"
        writer.add_tensor(name, values if is_encoded else gguf.quantize(values, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def read_values(path):
    return {name: gguf.dequantize(tensor.data, tensor.tensor_type) for name, tensor in read_tensors(path).items()}
