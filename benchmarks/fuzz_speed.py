"""What a fuzz run costs on one core: `python -m benchmarks.fuzz_speed [PATH:FUNCTION...]`.

Each figure comes from a new process on the CPU device: first with empty caches, then warm, then warm with ten times
the examples. CPU time is that of the check alone, without importing torch; memory is the process's peak.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

DEFAULT_TARGETS = ["kernels/softmax.py:softmax", "kernels/attention.py:attention"]
EXAMPLES = 100


def measure(target: str, examples: int) -> None:
    from verify.device import cpu_device
    from verify.fuzz.api import check_contract
    from verify.fuzz.contract import declared, make_contract
    from verify.loading import import_file, split_target

    path, name = split_target(target)
    with cpu_device():
        module = import_file(path)
    contract = declared(module).get(name) or make_contract(
        getattr(module, name), module.reference, module.SIGNATURE, dtypes=module.DTYPES
    )
    started = time.process_time()
    result = check_contract(contract, examples, device="cpu", out=None)
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([result.verdict, seconds, peak]))


def in_new_process(target: str, examples: int, cache: str) -> tuple[str, float, float]:
    code = f"from benchmarks.fuzz_speed import measure; measure({target!r}, {examples})"
    environment = os.environ | {"TRITON_VERIFY_CACHE": cache, "TRITON_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    output = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, check=True).stdout
    return tuple(json.loads(output.splitlines()[-1]))


def main() -> None:
    for target in sys.argv[1:] or DEFAULT_TARGETS:
        with tempfile.TemporaryDirectory() as cache:
            figures = {}
            for label, examples in (
                ("cold", EXAMPLES),
                ("warm", EXAMPLES),
                ("10x, new variants", 10 * EXAMPLES),
                ("10x, warm", 10 * EXAMPLES),
            ):
                verdict, seconds, peak = figures[label] = in_new_process(target, examples, cache)
                print(
                    f"{target}  {label:18}{examples:5} examples  {seconds:6.1f} s  {peak:5.0f} MB  {verdict}",
                    flush=True,
                )
        (_, seconds, peak), (_, long_seconds, long_peak) = figures["warm"], figures["10x, warm"]
        print(f"{target}  ten times the examples: time x{long_seconds / seconds:.1f}, memory x{long_peak / peak:.2f}")


if __name__ == "__main__":
    main()
