"""Runs the GPU tests under compute-sanitizer. Other arguments select tests, as pytest's do."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu"]
SANITIZER = [
    "compute-sanitizer",
    # XLA starts a compiler for each program, and none of those uses the GPU.
    *("--target-processes", "application-only"),
    # The CUDA libraries probe the driver with calls that are meant to fail.
    *("--report-api-errors", "no"),
    *("--print-limit", "0"),
]
WATCHED = {
    # The extension's own kernels, and those that it has from CUTLASS.
    "memcheck": ["--kernel-name", "kns=_ZN2te", "--kernel-name", "kns=_ZN7cutlass13device_kernel"],
    # cuBLASLt's kernels fault under racecheck if a filter leaves them out, so they stay in.
    "racecheck": ["--kernel-name-exclude", "kns=_fusion", "--kernel-name-exclude", "kns=cudnn"],
}
# The reference back end launches none of the extension's kernels anyway.
SLOW_UNDER_RACECHECK = re.compile(r"two_billion|\[reference\b")
# Racecheck crashes on a `cond` in a command buffer, in plain JAX too.
HAS_COND = re.compile(r"\bcond\b")
# One process under racecheck has taken this much of the host's memory.
WORKER_BYTES = 21 * 2**30


def collect(selection):
    listing = subprocess.run(
        [*PYTEST, "--collect-only", "-q", *selection], capture_output=True, text=True
    )
    if listing.returncode:
        sys.exit(listing.stdout + listing.stderr)
    return [line for line in listing.stdout.splitlines() if "::" in line]


def reports_nothing(output):
    """Races inside cuBLASLt's own kernels, which it does report, are not held against the tests."""
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", output)
    in_cublaslt = re.findall(r"Race reported between \w+ access at nvjet_", output)
    return bool(summary) and int(summary[1]) == len(in_cublaslt)


def jobs_of(tool, tests, workers, with_slow):
    """The tests of each process, and the XLA flags that they need."""
    apart = []
    if tool == "racecheck":
        tests = [test for test in tests if with_slow or not SLOW_UNDER_RACECHECK.search(test)]
        apart = [test for test in tests if HAS_COND.search(test)]
    rest = [test for test in tests if test not in apart]
    # Dealt out in turn, as slow tests come in runs.
    jobs = [(rest[i::workers], "") for i in range(workers)]
    return [job for job in [*jobs, (apart, "--xla_gpu_enable_command_buffer=")] if job[0]]


def workers_that_fit():
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(os.cpu_count(), memory // WORKER_BYTES))


def is_clean(tool, tests, xla_flags, log):
    # In XLA's pool, an access past one array would land in another, and go unseen.
    env = {**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    env["XLA_FLAGS"] = f"{env.get('XLA_FLAGS', '')} {xla_flags}".strip()
    with log.open("w") as file:
        command = [*SANITIZER, "--tool", tool, *WATCHED[tool], *PYTEST, "-v", *tests]
        status = subprocess.run(command, env=env, stdout=file, stderr=file).returncode
    output = log.read_text(errors="replace")
    clean = status == 0 and reports_nothing(output)
    verdict = "clean" if clean else f"NOT CLEAN (status {status})"
    print(f"{log}: {output.count(' PASSED')} of {len(tests)} passed, {verdict}", flush=True)
    return clean


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", choices=WATCHED, help="by default, both")
    parser.add_argument("--all", action="store_true", help="racecheck the slowest tests too")
    parser.add_argument("--workers", type=int, default=workers_that_fit())
    parser.add_argument("--logs", type=Path, default=Path("build/sanitize"))
    args, selection = parser.parse_known_args()
    if not shutil.which(SANITIZER[0]):
        parser.error("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    tests, tools = collect(selection), [args.tool] if args.tool else WATCHED
    args.logs.mkdir(parents=True, exist_ok=True)
    jobs = [
        (tool, *job, args.logs / f"{tool}-{i}.log")
        for tool in tools
        for i, job in enumerate(jobs_of(tool, tests, args.workers, args.all))
    ]
    with ThreadPoolExecutor(args.workers) as pool:
        verdicts = list(pool.map(lambda job: is_clean(*job), jobs))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
