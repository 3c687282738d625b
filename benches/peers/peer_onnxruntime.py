"""ONNX Runtime on the CPU, with all its graph optimizations, and for BERT also with its transformer optimizer."""

from pathlib import Path

import onnxruntime
from graph_runtime import Runner, tasks
from serve import THREADS, serve


def load(graph: str) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def rewrites(graph: str, folder: Path) -> list[str]:
    from onnxruntime.transformers.optimizer import optimize_model

    fused = str(folder / "fused.onnx")
    # The session does the other optimizations, for which this call would load PyTorch.
    optimize_model(graph, "bert", opt_level=0).save_model_to_file(fused)
    return [fused]


onnxruntime.disable_telemetry_events()
serve(f"{onnxruntime.__version__} in f32, {THREADS} threads", tasks(load, rewrites))
