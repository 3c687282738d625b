"""The tasks of a runtime that takes ONNX graphs. Each way that it has to run one is tried, and the fastest is timed."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Feeds = dict[str, NDArray[Any]]
Request = list[list[int]]
# Gives a graph's first output.
Runner = Callable[[Feeds], Floats]
# Loads the graph in a file.
Loader = Callable[[str], Runner]


def padded(request: Request) -> Feeds:
    ids = np.zeros((len(request), max(map(len, request))), np.int64)
    mask = np.zeros_like(ids)
    for row, text in enumerate(request):
        ids[row, : len(text)], mask[row, : len(text)] = text, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def embed(run: Runner, feeds: Feeds) -> Floats:
    """The mean of each text's states, at length 1."""
    sums = (feeds["attention_mask"][:, None].astype(np.float32) @ run(feeds))[:, 0]
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def fastest(calls: Iterable[Callable[[], Floats]]) -> Callable[[], Floats]:
    def seconds(call: Callable[[], Floats]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return min(calls, key=lambda call: min(seconds(call) for _ in range(3)))


def tasks(load: Loader, rewrites: Callable[[str, Path], Sequence[str]]) -> dict[str, Callable[..., object]]:
    """`rewrites` gives further forms of a BERT graph, as files in the folder that it is given."""

    def encoder(onnx: str, requests: list[Request]) -> Callable[[], Floats]:
        batches = [padded(request) for request in requests]

        def service(run: Runner) -> Callable[[], Floats]:
            return lambda: np.concatenate([embed(run, feeds) for feeds in batches][:2])

        with tempfile.TemporaryDirectory() as folder:
            return fastest([service(load(graph)) for graph in [onnx, *rewrites(onnx, Path(folder))]])

    def encoder_start(onnx: str, requests: list[Request]) -> dict[str, float]:
        start = time.perf_counter()
        run = load(onnx)
        times = [time.perf_counter()]
        for request in requests:
            embed(run, padded(request))
            times.append(time.perf_counter())
        return {"first_result": times[1] - start, "first_pass": times[-1] - times[0]}

    def classify(images: Floats, model: str) -> Callable[[], Floats]:
        x = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        with tempfile.TemporaryDirectory() as folder:
            script, graph = Path(__file__).with_name("export_resnet.py"), f"{folder}/resnet.onnx"
            subprocess.run([sys.executable, script, model, graph, *map(str, x.shape)], check=True)
            run = load(graph)
        return lambda: run({"x": x})

    return {"encoder": encoder, "encoder_start": encoder_start, "classify": classify}
