"""OpenVINO on the CPU, for latency. It is held to f32: by default it takes bf16 wherever the processor has that."""

import openvino
from graph_runtime import Runner, tasks
from serve import THREADS, serve

SETTINGS = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
CORE = openvino.Core()


def load(graph: str) -> Runner:
    # Left alone, it takes one thread of each core, and so fewer than the others where cores are shared.
    request = CORE.compile_model(graph, "CPU", SETTINGS | {"ENABLE_HYPER_THREADING": True}).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


serve(f"{openvino.__version__} in f32, {THREADS} threads", tasks(load, lambda graph, folder: []))
