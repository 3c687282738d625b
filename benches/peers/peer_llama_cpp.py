"""llama.cpp, built for this processor, on the checkpoint's own weights. Its C interface is called
directly, with its default options."""

import functools
import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors import deserialize

from serve import THREADS, serve

# Where the benchmark put this script, and which it removes.
SCRATCH = Path(__file__).parent


def convert(folder, path):
    """Writes the checkpoint as GGUF, with no tokenizer and no rounding."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise NotImplementedError("the llama.cpp peer takes no model with RoPE scaling")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(folder.glob("model*.safetensors")):
        for name, tensor in sorted(deserialize(file.read_bytes())):
            kind, shape = gguf.GGMLQuantizationType[tensor["dtype"]], tensor["shape"]
            rows = np.frombuffer(tensor["data"], np.uint8).reshape(*shape[:-1], -1)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp turns neighbouring features together, and transformers the two halves.
                rows = rows.reshape(-1, 2, head_dim // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
            if len(shape) == 1:
                rows, kind = gguf.dequantize(rows, kind), None
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return config["vocab_size"]


@functools.cache
def load(folder):
    path = SCRATCH / "model.gguf"
    vocabulary = convert(Path(folder), path)
    options = llama_cpp.llama_model_default_params()
    options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # A mapped file may get no huge pages.
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    if not model:
        raise SystemExit("llama.cpp cannot load the converted model")
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 512, THREADS, THREADS
    return llama_cpp.llama_init_from_model(model, options), vocabulary


def feed(model, tokens, step):
    context, vocabulary = load(model)
    pieces = [tokens[at : at + step] for at in range(0, len(tokens), step)]
    pieces = [(llama_cpp.llama_token * len(piece))(*piece) for piece in pieces]

    def call():
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        for piece in pieces:
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(piece, len(piece))):
                raise SystemExit("llama.cpp cannot decode")
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), [vocabulary])
            logits.argmax()
        return logits

    return call


llama_cpp._logger.set_verbose(False)
llama_cpp.llama_backend_init()
features = llama_cpp.llama_print_system_info().decode().partition(":")[2].replace("= 1 |", "").split()
serve(
    f"llama-cpp-python {llama_cpp.__version__} with {' '.join(features)}, {THREADS} threads",
    {"prefill": feed, "decode": feed},
)
