"""The loop that every peer runs: a line of JSON in, a line of JSON out.

{}                      -> the peer's version and build
{"op", "attrs", "file"} -> whether it can do this task, whose result it has then checked
{"calls"}               -> the seconds that this many calls take
{"question", "attrs"}   -> what the task of that name gives, or null if there is none
"""

import json
import os
import sys
import time

import numpy as np
from safetensors import deserialize

THREADS = int(os.environ["OMP_NUM_THREADS"])

# Loose enough for a peer that rounds activations to bf16, or through a quantized model to int8. It shows that the work
# is the same.
TOLERANCE = 0.02
QUANTIZED_TOLERANCE = 0.1


def read_tensors(path):
    """The tensors of a safetensors file as numpy arrays with bf16 widened to f32, each with its stored type."""
    types = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I32": "<i4", "I64": "<i8", "U8": "u1", "BOOL": "?"}
    with open(path, "rb") as file:
        stored = deserialize(file.read())
    arrays = {}
    for name, tensor in sorted(stored, key=lambda pair: pair[0]):
        array = np.frombuffer(tensor["data"], types[tensor["dtype"]]).reshape(tensor["shape"])
        if tensor["dtype"] == "BF16":
            array = (array.astype("<u4") << 16).view("<f4")
        arrays[name] = aligned(array), tensor["dtype"]
    return arrays


def aligned(array):
    """A copy that starts on a cache line."""
    room = np.empty(array.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def operands(a, b, transpose_a=False, transpose_b=False):
    """The two sides of a matmul, as views."""
    return a.mT if transpose_a else a, b.mT if transpose_b else b


def settle():
    """Waits until this process's threads have stopped spinning."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
    sys.exit("the peer's threads never stop spinning; unset OMP_WAIT_POLICY and KMP_BLOCKTIME")


def prepare(task, request, to_numpy, from_numpy):
    """The call that does the task, once it has given kiln's result; or None if the peer cannot."""
    tensors = read_tensors(request["file"])
    expected = tensors.pop("expected")[0].astype(np.float64)
    tensors = {name: from_numpy(*tensor) for name, tensor in tensors.items()}
    try:
        call = task(**tensors, **request["attrs"])
    except NotImplementedError as reason:
        print(f"NOT RUN: {reason}", file=sys.stderr)
        return None
    result = to_numpy(call()).reshape(expected.shape)
    is_quantized = request["attrs"].get("quantize")
    if is_quantized:
        # Rounding to int8 mostly shifts all of the logits alike, which changes no probability.
        result, expected = result - result.mean(), expected - expected.mean()
    distance = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    if not distance <= (QUANTIZED_TOLERANCE if is_quantized else TOLERANCE):
        sys.exit(f"the peer's result is {distance:.3g} away from kiln's")
    return call


def serve(description, tasks, to_numpy=np.asarray, from_numpy=lambda array, _: array, finish=lambda: None):
    """`tasks` maps an op to a function that takes its arguments and gives the call to time.

    `finish` waits for the calls that are still running.
    """
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    call = None
    for line in sys.stdin:
        request = json.loads(line)
        if "calls" in request:
            start = time.perf_counter()
            for _ in range(request["calls"]):
                call()
            finish()
            answer = time.perf_counter() - start
        elif "op" in request:
            task = tasks.get(request["op"])
            call = task and prepare(task, request, to_numpy, from_numpy)
            answer = call is not None
        elif "question" in request:
            task = tasks.get(request["question"])
            answer = task and task(**request["attrs"])
        else:
            answer = description
        settle()
        print(json.dumps(answer), file=answers, flush=True)
