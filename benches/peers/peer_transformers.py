"""Hugging Face's transformers on the CPU, in f32."""

import functools

import torch
import transformers

from serve import serve


@functools.cache
def load(folder):
    transformers.utils.logging.disable_progress_bar()
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def feed(model, tokens, step):
    model, pieces = load(model), torch.tensor([tokens]).split(step, 1)

    def call():
        cache = None
        for piece in pieces:
            output = model(piece, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = output.past_key_values
            output.logits.argmax().item()
        return output.logits

    return call


with torch.inference_mode():
    serve(
        f"{transformers.__version__} in f32, {torch.get_num_threads()} threads",
        {"prefill": feed, "decode": feed},
    )
