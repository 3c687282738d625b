"""A Llama with random weights, as a GGUF file whose matrices all have one format."""

import ctypes
import functools
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray


def quantized(kind: int, rows: int, cols: int) -> NDArray[np.uint8]:
    """A random matrix, which llama.cpp's own code rounds."""
    ggml = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-base.*"))))
    values = np.random.default_rng(rows + cols).standard_normal((rows, cols), np.float32) * np.float32(0.5 / cols**0.5)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.empty((rows, cols // length * size), np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (values, blocks)]
    ggml.ggml_quantize_chunk(int(kind), *pointers, *map(ctypes.c_int64, (0, rows, cols)), None)
    return blocks


def write(format: str, layers: int, width: int, inner: int, heads: int, key_heads: int, vocabulary: int) -> str:
    """Gives the file's path. Matrices of one shape are copies, which a runtime cannot know."""
    path, kind = Path(__file__).with_name("random.gguf"), gguf.GGMLQuantizationType[format]
    # An earlier one may still be mapped.
    path.unlink(missing_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("no_vocab")
    matrix, keys = functools.cache(quantized), width // heads * key_heads
    attention = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width}
    shapes = {name: (rows, width) for name, rows in (attention | {"ffn_gate": inner, "ffn_up": inner}).items()}
    writer.add_tensor("token_embd.weight", matrix(kind, vocabulary, width), raw_dtype=kind)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        for name, shape in (shapes | {"ffn_down": (width, inner)}).items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix(kind, *shape), raw_dtype=kind)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
