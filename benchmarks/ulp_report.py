"""The whole ULP report from a cold cache, then from a warm one: `python -m benchmarks.ulp_report [ulp's options]`."""

import os
import resource
import subprocess
import sys
import tempfile
import time


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TRITON_VERIFY_CACHE": f"{cache}/verify", "TRITON_CACHE_DIR": f"{cache}/triton"}
        for state in ("cold", "warm"):
            start, used = time.monotonic(), cpu_seconds()
            command = [sys.executable, "-m", "verify", "ulp", *sys.argv[1:]]
            run = subprocess.run(command, env=environment, capture_output=True, text=True)
            print(f"{state}: {time.monotonic() - start:.0f} s, {cpu_seconds() - used:.0f} CPU s, exit {run.returncode}")
            print(*(run.stdout or run.stderr).splitlines()[-2:], sep="\n", flush=True)


if __name__ == "__main__":
    main()
