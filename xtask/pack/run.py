#!/usr/bin/env python3
"""Tests and times kiln on this machine's GPU. Each part ends within 8 minutes and writes PART.json.

self-test  every variant against its reference, each in a process of its own
bench      the operators beside PyTorch: the unproven first guesses, and then the proven ones
sanitize   small cases of every variant under compute-sanitizer
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROBE = Path(__file__).resolve().with_name("kiln-probe")

# No process is started or left running after this many seconds.
BUDGET = 460
SANITIZERS = ["memcheck", "synccheck", "racecheck"]
GOOD = {"passed", "no plan"}


def execute(command, deadline, limit=BUDGET):
    """The outcome of `command`, and its standard output. All that it starts is killed at the limit."""
    start = time.monotonic()
    if start >= deadline:
        return {"status": "not reached"}, ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **pipes)
    try:
        out, err = process.communicate(timeout=min(limit, deadline - start))
        status = "passed" if process.returncode == 0 else "failed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        status = "timed out"
        try:
            out, err = process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            out, err = "", "it is stuck in the driver"
    outcome = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    if status != "passed":
        outcome["output"] = (out + err)[-4000:]
    return outcome, out


def test(options, variant, wrapper=(), extra=()):
    names = [variant["op"], variant["variant"]]
    command = [*wrapper, PROBE, "self-test", "--backend", options.backend, *extra, *names]
    outcome, out = execute(command, options.deadline, options.limit)
    reports = [json.loads(line) for line in out.splitlines() if line.startswith('{"')]
    if reports:
        outcome.update(reports[-1])
    if outcome["status"] == "passed" and not outcome.get("passed"):
        # A sanitizer that cannot start the program still ends with success.
        outcome.update({"status": "no plan"} if reports else {"status": "failed", "output": out[-4000:]})
    print(f"{variant['op']:22} {variant['variant']:13} {variant.get('tool', ''):10} {outcome['status']}", flush=True)
    return {**variant, **outcome}


def self_test(options, variants):
    # An unproven variant that takes the GPU down must not take the others' results with it.
    with ThreadPoolExecutor(options.jobs) as pool:
        for unproven in (False, True):
            yield from pool.map(lambda v: test(options, v), [v for v in variants if v["unproven"] == unproven])


def sanitize(options, variants):
    tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit()}/bin")
    if not tool:
        sys.exit("error: compute-sanitizer is not on the PATH")
    # A variant with no plan here never calls CUDA.
    flags = ["--error-exitcode", "9", "--require-cuda-init", "no", "--report-api-errors", "no"]

    def checked(job):
        return test(options, job, [tool, "--tool", job["tool"], *flags], ["--small"])

    with ThreadPoolExecutor(options.jobs) as pool:
        yield from pool.map(checked, [{**variant, "tool": name} for name in SANITIZERS for variant in variants])


def bench(options, variants):
    os.environ.setdefault("KILN_PEERS_PYTHON", sys.executable)
    rows = options.out / "rows.json"
    halfway = (time.monotonic() + options.deadline) / 2
    for extra, deadline in ((["--unproven"], halfway), ([], options.deadline)):
        command = [PROBE, "bench", "--backend", options.backend, "--filter", options.filter, "--json", rows]
        command += ["--charts", options.out / ("unproven-charts" if extra else "charts")]
        outcome, out = execute([*command, "--operators", "--peer", "pytorch", *extra], deadline)
        print(out, end="", flush=True)
        outcome["rows"] = json.loads(rows.read_text() or "[]") if rows.exists() else []
        rows.unlink(missing_ok=True)
        if outcome["status"] == "passed" and not outcome["rows"]:
            outcome["status"] = "no plan"
        yield {"unproven": bool(extra), **outcome}


def toolkit():
    nvcc = shutil.which("nvcc")
    return Path(os.environ.get("CUDA_PATH") or (Path(nvcc).resolve().parents[1] if nvcc else "/usr/local/cuda"))


def main():
    parts = {"self-test": self_test, "bench": bench, "sanitize": sanitize}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--backend", default="cuda", help="cuda (the default), wgpu or cpu")
    parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the JSON")
    parser.add_argument("--filter", default="", help="only the variants or rows that hold every word of this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--limit", type=float, default=240, help="seconds for one variant")
    options = parser.parse_args()
    options.deadline = time.monotonic() + BUDGET
    options.out.mkdir(parents=True, exist_ok=True)

    os.environ["CUDA_PATH"] = str(toolkit())
    libraries = [os.environ.get("LD_LIBRARY_PATH"), toolkit() / "lib64"]
    os.environ["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in libraries if folder)
    outcome, out = execute([PROBE, "variants", "--backend", options.backend], options.deadline, 60)
    if outcome["status"] != "passed":
        sys.exit(outcome["output"] or "error: the device does not open")
    report = json.loads(out)
    words = options.filter.split()
    variants = [v for v in report.pop("variants") if all(word in f"{v['op']} {v['variant']}" for word in words)]

    report["results"] = []
    for result in parts[options.part](options, variants):
        report["results"].append(result)
        (options.out / f"{options.part}.json").write_text(json.dumps(report, indent=1) + "\n")
    counts = Counter(result["status"] for result in report["results"])
    print(", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing matches --filter")
    sys.exit(0 if counts["passed"] and set(counts) <= GOOD else 1)


main()
