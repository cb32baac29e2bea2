"""Run the tests marked `gpu` and benchmark nnlib against other libraries on a GPU. Print a Markdown report."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import gpu_cases
import harness

PROCESS_COUNT = min(os.cpu_count(), 16)


def describe_device():
    code = "import jax; print(jax.devices()[0].device_kind)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"JAX cannot use the device:\n{result.stderr.strip().splitlines()[-1]}")
    return result.stdout.strip()


def run_tests():
    """Print the summary of the tests marked `gpu`, and return whether they passed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-n", str(PROCESS_COUNT), "tests/test_gpu.py"]
    # The tests also use the CPU backend, as the reference.
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    environment["COLUMNS"] = "400"  # pytest truncates the summary of a failure to this width
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE, text=True)
    summary = [line for line in result.stdout.splitlines()[:-1] if line.startswith(("FAILED", "ERROR"))]
    print("```", *summary, *result.stdout.splitlines()[-1:], "```\n", sep="\n", flush=True)
    return result.returncode == 0


def measure_cases(cases):
    """Compile the variants of `cases` in parallel, then time them sequentially. Return whether all succeeded."""
    has_failure = False
    with ExitStack() as stack:
        worker_pools = [stack.enter_context(harness.WorkerPool()) for _ in cases]
        with ThreadPoolExecutor(PROCESS_COUNT) as executor:
            futures = [
                {
                    name: executor.submit(harness.measure_first_run, workers, name, factory)
                    for name, factory in case.variants.items()
                }
                for case, workers in zip(cases, worker_pools, strict=True)
            ]
        for case, workers, case_futures in zip(cases, worker_pools, futures, strict=True):
            try:
                timings = {name: future.result() for name, future in case_futures.items()}
                timings = harness.measure_rounds(case, workers, timings)
                print(harness.format_table_rows(case, timings), flush=True)
            except (EOFError, ConnectionError):  # the worker has already printed its traceback
                print(f"| {case.name} | failed | | | | |", flush=True)
                has_failure = True
    return not has_failure


def print_trials(cache_directory):
    print("\n| Operation | Input shape | Choice | Trial |\n|---|---|---|---|")
    records = (json.loads(path.read_text()) for path in Path(cache_directory).glob("implementations/*.json"))
    for record in sorted(records, key=lambda record: (record["operation"], record["shapes"])):
        outcomes = "; ".join(
            f"{name} {outcome}" if isinstance(outcome, str) else f"{name} {outcome * 1e6:,.0f} µs"
            for name, outcome in record["outcomes"].items()
        )
        print(f"| {record['operation']} | {record['shapes'][0]} | {record['choice']} | {outcomes} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "keywords", nargs="*", help="skip the tests, and run the cases whose names contain one of these"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = args.device  # JAX raises an error instead of falling back to the CPU
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print(f"{describe_device()}; {harness.describe_environment(['torch', 'triton', 'gensim'])}\n", flush=True)

    successes = [] if args.keywords else [run_tests()]
    print(harness.TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["NNLIB_CACHE"] = cache_directory  # an empty cache forces nnlib to compile and run its trials
        # Force the implementation trials, because a timed run is below the trial threshold.
        os.environ.setdefault("NNLIB_IMPLEMENTATION", "fastest")
        cases = harness.filter_cases(gpu_cases.get_step_cases(args.device), args.keywords)
        successes += map(measure_cases, itertools.batched(cases, max(PROCESS_COUNT // 2, 1)))
        try:
            for case in harness.filter_cases(gpu_cases.get_word_vector_cases(args.device), args.keywords):
                # Start the variants sequentially, because their first runs are timed.
                with harness.WorkerPool() as workers:
                    print(harness.format_table_rows(case, harness.measure_case(case, workers)), flush=True)
        finally:
            print_trials(cache_directory)
    if not gpu_cases.get_word_vector_cases(args.device):
        print("\nword2vec was not timed: NNLIB_DATA must be a directory that contains enwiki/.")
    return 0 if all(successes) else 1


if __name__ == "__main__":
    sys.exit(main())
