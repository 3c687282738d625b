#!/usr/bin/env python3
"""Tests and times kiln on this machine's GPU, and writes report.json as it goes.

The parts run in this order, each job in a process of its own, so that one failure ends nothing else:

self-test  the default variants against their references, and then the unproven ones
model      a small language model, with graphs, streams and events
bench      the headline rows beside PyTorch, on the default variants and then on the unproven
tune       a search among the variants of some matmuls
sanitize   small cases under compute-sanitizer

The exit status is 1 if anything failed, 3 if nothing did but time ran out, and otherwise 0.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Record = dict[str, Any]

PROBE = str(Path(__file__).resolve().with_name("kiln-probe"))
# What a language model runs comes first.
FIRST_OPERATORS = ["linear", "matmul", "attention", "paged_attention", "rms_norm", "softmax", "rope", "embedding"]
MODEL_CHECKS = ["graphs", "streams", "bf16", "quantized", "collectives"]
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
# For a GPU in hardware, and for any other device.
HEADLINES = {
    True: "matmul a=4096x4096,attention q=2x16,rms_norm bf16 16384,softmax bf16 16384,linear weight=12288,linear Q4_K,"
    "matmul a=8192x8192,conv bf16 x=128x14x14,attention_backward q=1x32x4096",
    False: "matmul a=256x256,softmax x=256x512",
}
TUNED = {True: "matmul a=4096x4096 bf16,matmul a=128x16384,matmul a=1x4096", False: "matmul a=2x576 b=576x960"}


@dataclass
class Run:
    options: argparse.Namespace
    report: Record
    variants: list[Record]
    # The end of the stage at hand.
    deadline: float = 0.0
    results: list[Record] = field(default_factory=list)

    def probe(self, task: str, *arguments: str) -> list[str]:
        return [PROBE, task, "--backend", self.options.backend, *arguments]

    def each(self, work: Callable[[Record], Record], jobs: Iterable[Record]) -> Iterator[Record]:
        with ThreadPoolExecutor(self.options.jobs) as pool:
            yield from (done.result() for done in as_completed([pool.submit(work, job) for job in jobs]))


def execute(command: list[str], deadline: float, limit: float) -> tuple[Record, str]:
    """The outcome of `command`, and its standard output. All that it starts is killed at the limit or the deadline."""
    start = time.monotonic()
    if start >= deadline:
        return {"status": "not reached"}, ""
    pipes: Record = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **pipes)
    try:
        out, err = process.communicate(timeout=min(limit, deadline - start))
        status = "passed" if process.returncode == 0 else "failed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        status = "timed out" if limit < deadline - start else "cut short"
        try:
            out, err = process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            out, err, status = "", "it is stuck in the driver", "timed out"
    outcome: Record = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    if status != "passed" or err:
        outcome["output"] = (err if status == "passed" else out + err)[-4000:]
    return outcome, out


def test(run: Run, job: Record, command: list[str]) -> Record:
    """Runs a test that prints how many cases passed."""
    outcome, out = execute(command, run.deadline, run.options.limit or (240 if run.options.part else 50))
    reports = [json.loads(line) for line in out.splitlines() if line.startswith('{"') and line.endswith("}")]
    if reports:
        outcome.update(reports[-1])
    if outcome["status"] == "passed" and not outcome.get("passed"):
        # A sanitizer that cannot start the program still ends with success.
        outcome.update({"status": "no plan"} if reports else {"status": "failed", "output": out[-4000:]})
    return job | outcome


def self_test(run: Run, unproven: bool) -> Iterator[Record]:
    effort = ["--quick"] if run.options.part is None else []
    jobs = [variant for variant in run.variants if variant["unproven"] == unproven]
    return run.each(lambda job: test(run, job, run.probe("self-test", *effort, job["op"], job["variant"])), jobs)


def model(run: Run) -> Iterator[Record]:
    jobs = [{"check": check} for check in MODEL_CHECKS]
    return run.each(lambda job: test(run, job, run.probe("model-test", job["check"])), jobs)


def bench(run: Run, unproven: bool) -> Iterator[Record]:
    if "KILN_PEERS_PYTHON" in os.environ or importlib.util.find_spec("torch") is not None:
        os.environ.setdefault("KILN_PEERS_PYTHON", sys.executable)
        result = time_rows(run, unproven, has_peer=True)
        yield result
        # If PyTorch is at fault, kiln's own figures are still to be had.
        if result["status"] != "failed":
            return
    yield time_rows(run, unproven, has_peer=False)


def time_rows(run: Run, unproven: bool, has_peer: bool) -> Record:
    wanted = run.options.filter or ("" if run.options.part else HEADLINES[run.report["large"]])
    charts = run.options.out / ("unproven-charts" if unproven else "charts")
    with tempfile.NamedTemporaryFile("r") as file:
        command = run.probe("bench", "--operators", "--filter", wanted, "--json", file.name, "--charts", str(charts))
        command += ["--unproven"] * unproven + ["--peer", "pytorch"] * has_peer
        outcome, out = execute(command, run.deadline, float("inf"))
        print(out, end="", flush=True)
        text = file.read()
    # It may have been killed while it wrote.
    rows = json.loads(text) if text.endswith("]\n") else []
    if outcome["status"] == "passed" and not rows:
        outcome["status"] = "no plan"
    return {"unproven": unproven, "peer": "pytorch" if has_peer else "NOT RUN", **outcome, "rows": rows}


def tune(run: Run) -> Iterator[Record]:
    wanted = run.options.filter or TUNED[run.report["large"]]
    with tempfile.TemporaryDirectory() as cache:
        command = run.probe("tune", "--unproven", "--budget", "5", "--filter", wanted)
        outcome, out = execute(["env", f"KILN_CACHE_DIR={cache}", *command], run.deadline, float("inf"))
        kept = Path(cache, "tuning.json")
        outcome["cache"] = json.loads(kept.read_text()) if kept.exists() else None
    if " is excluded: " in out or " not tuned: " in out:
        outcome["status"] = "failed"
    yield outcome | {"choices": out.splitlines()}


def sanitize(run: Run) -> Iterator[Record]:
    tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit()}/bin")
    if tool is None:
        status = "failed" if run.options.backend == "cuda" else "no plan"
        return iter([{"status": status, "output": "compute-sanitizer is not on the PATH"}])
    # A variant with no plan here never calls CUDA.
    flags = ["--error-exitcode", "9", "--require-cuda-init", "no", "--report-api-errors", "no"]
    idle = [(result.get("op"), result.get("variant")) for result in run.results if result["status"] == "no plan"]
    variants = [variant for variant in run.variants if (variant["op"], variant["variant"]) not in idle]
    jobs = [v | {"tool": name} for v in sorted(variants, key=lambda v: not v["unproven"]) for name in SANITIZERS]

    def checked(job: Record) -> Record:
        command = run.probe("self-test", "--small", job["op"], job["variant"])
        return test(run, job, [tool, "--tool", job["tool"], *flags, *command])

    return run.each(checked, jobs)


# Each stage with its part and its share of the time. What one leaves goes to the next.
STAGES: list[tuple[str, str, int, Callable[[Run], Iterator[Record]]]] = [
    ("default variants", "self-test", 26, lambda run: self_test(run, False)),
    ("unproven variants", "self-test", 12, lambda run: self_test(run, True)),
    ("model", "model", 10, model),
    ("default rows", "bench", 18, lambda run: bench(run, False)),
    ("unproven rows", "bench", 10, lambda run: bench(run, True)),
    ("tuning", "tune", 9, tune),
    ("sanitizer", "sanitize", 15, sanitize),
]


def toolkit() -> Path:
    nvcc = shutil.which("nvcc")
    return Path(os.environ.get("CUDA_PATH") or (Path(nvcc).resolve().parents[1] if nvcc else "/usr/local/cuda"))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = list(dict.fromkeys(part for _, part, _, _ in STAGES))
    parser.add_argument("part", nargs="?", choices=parts, help="only this part, in full; it writes PART.json")
    parser.add_argument("--backend", default="cuda", help="cuda (the default), wgpu or cpu")
    parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the report")
    parser.add_argument("--filter", default="", help="only the variants or rows that hold every word of this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--limit", type=float, help="seconds for one test: 50, or 240 with a part")
    parser.add_argument("--minutes", type=float, default=9, help="the time for everything")
    return parser.parse_args()


def main() -> int:
    options, start = parse_options(), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["CUDA_PATH"] = str(toolkit())
    # Only NVRTC: the rest of the toolkit would hide PyTorch's own libraries.
    nvrtc = tempfile.TemporaryDirectory()
    for library in (toolkit() / "lib64").glob("libnvrtc*"):
        Path(nvrtc.name, library.name).symlink_to(library)
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), nvrtc.name]))
    outcome, out = execute([PROBE, "variants", "--backend", options.backend], start + 120, 60)
    if outcome["status"] != "passed":
        sys.exit(outcome["output"] or "error: the device does not open")
    report = json.loads(out)
    words = options.filter.split()
    variants = [v for v in report.pop("variants") if all(word in f"{v['op']} {v['variant']}" for word in words)]
    variants.sort(key=lambda v: [*FIRST_OPERATORS, v["op"]].index(v["op"]))
    run, path = Run(options, report, variants), options.out / f"{options.part or 'report'}.json"
    stages = [stage for stage in STAGES if options.part in (None, stage[1])]
    report.update(summary={}, results=run.results)

    run.deadline = start
    for name, _, share, work in stages:
        run.deadline += 60 * options.minutes * share / sum(stage[2] for stage in stages)
        counts = report["summary"][name] = Counter[str]()
        for result in work(run):
            run.results.append({"stage": name} | result)
            counts[result["status"]] += 1
            names = " ".join(result[key] for key in ("op", "variant", "tool", "check") if key in result)
            print(f"{name:18} {names:46} {result['status']}", flush=True)
            path.with_suffix(".tmp").write_text(json.dumps(report, indent=1) + "\n")
            path.with_suffix(".tmp").replace(path)

    for name, counts in report["summary"].items():
        print(f"{name}:", ", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing to run")
    print(f"The report is {path}")
    statuses = {result["status"] for result in run.results}
    if statuses & {"failed", "timed out"} or "passed" not in statuses:
        return 1
    return 3 if statuses & {"cut short", "not reached"} else 0


sys.exit(main())
