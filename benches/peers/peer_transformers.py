"""Hugging Face's transformers on the CPU, in f32."""

import functools
import inspect

import torch
import transformers

from serve import serve

# The name of this argument depends on the version.
ARGUMENTS = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
CACHE = "cache" if "cache" in ARGUMENTS else "past_key_values"


@functools.cache
def load(folder):
    transformers.utils.logging.disable_progress_bar()
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def feed(model, tokens, step, quantize):
    if quantize or model.endswith(".gguf"):
        raise NotImplementedError("transformers would widen quantized weights")
    model, pieces = load(model), torch.tensor([tokens]).split(step, 1)

    def call():
        cache = transformers.DynamicCache()
        for piece in pieces:
            output = model(piece, use_cache=True, logits_to_keep=1, **{CACHE: cache})
            output.logits.argmax().item()
        return output.logits

    return call


with torch.inference_mode():
    serve(
        f"{transformers.__version__} in f32, {torch.get_num_threads()} threads",
        {"prefill": feed, "decode": feed},
    )
