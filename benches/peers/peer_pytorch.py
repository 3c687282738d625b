"""PyTorch, on the device that the command line names."""

import sys

import torch

from serve import serve
from torch_matrices import TASKS as SPARSE_TASKS
from torch_operators import TASKS
from torch_resnet import classify

DEVICE = sys.argv[1]
finish = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
# kiln's f32 is not rounded either.
torch.backends.cudnn.allow_tf32 = False


def tensor(array, stored):
    # The CPU's rows keep bf16 weights widened, as OpenBLAS must.
    dtype = torch.bfloat16 if stored == "BF16" and DEVICE == "cuda" else None
    return torch.from_numpy(array).to(DEVICE, dtype)


hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else torch.backends.cpu.get_cpu_capability()
with torch.inference_mode():
    description = f"{torch.__version__} for {hardware}, eager, {torch.get_num_threads()} threads"
    tasks = TASKS | SPARSE_TASKS | {"classify": classify}
    serve(description, tasks, lambda result: result.double().cpu().numpy(), tensor, finish)
