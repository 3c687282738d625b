"""llama.cpp, built for this processor, on the checkpoint's own weights or on its own quantization of them. Its C
interface is called directly, with its default options."""

import ctypes
import functools
import json
import logging
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors import deserialize

import random_model
from serve import THREADS, serve

# Where the benchmark put this script, and which it removes.
SCRATCH = Path(__file__).parent


def add_tokenizer(writer, folder, config):
    """Only SmolLM's kind is known. Timing needs none."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != ["Digits", "ByteLevel"]:
        return writer.add_tokenizer_model("no_vocab")
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {added["content"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    settings = folder / "tokenizer_config.json"
    if settings.exists() and (template := json.loads(settings.read_text()).get("chat_template")):
        writer.add_chat_template(template)


def convert(folder, path):
    """Writes the checkpoint as GGUF, with no rounding."""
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
    add_tokenizer(writer, folder, config)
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


@functools.cache
def gguf_file(folder, quantize):
    """The model as a GGUF file, in the mix of types that llama.cpp has under that name."""
    if Path(folder).is_file():
        return Path(folder)
    path = SCRATCH / f"model-{quantize}.gguf"
    if quantize is None:
        convert(Path(folder), path)
        return path
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantize}")
    if llama_cpp.llama_model_quantize(bytes(gguf_file(folder, None)), bytes(path), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp cannot make {quantize}")
    return path


@functools.cache
def load(folder, quantize):
    path = gguf_file(folder, quantize)
    options = llama_cpp.llama_model_default_params()
    options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # A mapped file may get no huge pages.
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    if not model:
        raise SystemExit("llama.cpp cannot load the converted model")
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 512, THREADS, THREADS
    return llama_cpp.llama_init_from_model(model, options), llama_cpp.llama_model_get_vocab(model)


def perplexity(model, quantize, text):
    """The file, the tokens of `text`, and the perplexity of all of them but the first."""
    context, vocab = load(model, quantize)
    room, text = (llama_cpp.llama_token * 512)(), text.encode()
    count = llama_cpp.llama_tokenize(vocab, text, len(text), room, len(room), True, False)
    tokens, batch = room[:count], llama_cpp.llama_batch_get_one(room, count)
    batch.logits = (ctypes.c_int8 * count)(*[1] * count)
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    if llama_cpp.llama_decode(context, batch):
        raise SystemExit("llama.cpp cannot decode")
    shape = [count, llama_cpp.llama_vocab_n_tokens(vocab)]
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape)[:-1].astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(count - 1), tokens[1:]]
    return {"file": str(gguf_file(model, quantize)), "tokens": tokens, "perplexity": np.exp(losses.mean())}


def feed(model, tokens, step, quantize):
    context, vocab = load(model, quantize)
    vocabulary = llama_cpp.llama_vocab_n_tokens(vocab)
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


def generate_start(model: str, prompt: list[int], decoded: int) -> dict[str, float]:
    """The times of a newly loaded model, which it maps as it does by default."""
    path = gguf_file(model, None)
    start = time.perf_counter()
    weights = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = len(prompt) + decoded, THREADS, THREADS
    context = llama_cpp.llama_init_from_model(weights, options)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(weights))
    times = [time.perf_counter()]
    for piece in [prompt, *([token] for token in range(1, decoded + 1))]:
        tokens = (llama_cpp.llama_token * len(piece))(*piece)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(piece))):
            raise SystemExit("llama.cpp cannot decode")
        np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), [vocabulary]).argmax()
        times.append(time.perf_counter())
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(weights)
    return {"first_result": times[1] - start, "first_pass": times[-1] - times[0]}


# It would warn of each matrix that is too narrow for a K format.
logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
llama_cpp.llama_backend_init()
features = llama_cpp.llama_print_system_info().decode().partition(":")[2].replace("= 1 |", "").split()
serve(
    f"llama-cpp-python {llama_cpp.__version__} with {' '.join(features)}, {THREADS} threads",
    {"prefill": feed, "decode": feed, "perplexity": perplexity, "generate_start": generate_start}
    | {"random_model": random_model.write},
)
