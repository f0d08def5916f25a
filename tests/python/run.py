"""Runs pytest on four ranks at once; every test is collective.

usage: PYTHONPATH=build/python python3 tests/python/run.py cpu|cuda [PYTEST ARGUMENTS]
"""

import datetime
import glob
import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RANKS = 4
SKIPPED = 77
HERE = Path(__file__).resolve().parent
RUNNER = HERE.parent / "runner"


def run_rank(rank: int, folder: Path, tests: Path, arguments: list[str]) -> None:
    import pytest
    import torch.distributed as dist

    if rank != 0:
        with open(folder / f"{rank}.log", "w") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL takes one rank a GPU on each host
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, RANKS, rank)
    # The first failure ends the run, since it leaves the ranks out of step.
    options = ["-qx", "--tb=short", "--no-header", "-p", "no:cacheprovider", "-p", "pytest_skips"]
    sys.path += [str(RUNNER), str(HERE)]
    status = pytest.main([str(tests), *options, *arguments])
    dist.destroy_process_group()
    sys.exit(status)


def skip(reason: str) -> int:
    print(f"SKIPPED: {reason}", flush=True)
    return subprocess.run([RUNNER / "allowed-skips", "gpu.python", reason]).returncode or SKIPPED


def main(tests: Path = HERE, preload: tuple[str, ...] = ()) -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in ("cpu", "cuda"):
        sys.exit(__doc__)
    device, arguments = sys.argv[1], sys.argv[2:]
    if device == "cuda" and not glob.glob("/dev/nvidia[0-9]*"):
        return skip("there is no GPU")
    for module in "torch", "pytest":
        if importlib.util.find_spec(module) is None:
            sys.exit(
                f"{sys.executable} has no {module}; `make setup test` installs it.\n"
                "To go on without the Python package, add CMAKE_FLAGS=-DEPCCL_BUILD_PYTHON=OFF."
            )
    if (
        device == "cuda"
        and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ
        and shutil.which("nvidia-cuda-mps-control")
    ):
        os.execv(HERE / "../../tools/with-mps", ["with-mps", sys.executable, *sys.argv])

    os.environ.update(
        EPCCL_DEVICE="cuda" if device == "cuda" else "host",
        EPCCL_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
        CUBLAS_WORKSPACE_CONFIG=":4096:8",  # which deterministic mode asks for
        OMP_NUM_THREADS="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    os.environ.setdefault("EPCCL_TIMEOUT", "60")
    # Once, before the fork: importing takes longer than the tests.
    for module in "pytest", "torch._dynamo", "torch._functorch.aot_autograd", "epccl.deep_ep", *preload:
        importlib.import_module(module)
    if device == "cuda" and sys.modules["torch"].version.cuda is None:
        return skip("this PyTorch was built without CUDA")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(rank, folder, tests, arguments)) for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        for rank, process in enumerate(ranks):
            process.join()
            if rank != 0 and process.exitcode != 0:
                print(f"rank {rank} ended with {process.exitcode}:", (folder / f"{rank}.log").read_text())
    return int(any(process.exitcode != 0 for process in ranks))


if __name__ == "__main__":
    sys.exit(main())
