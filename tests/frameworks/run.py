"""Runs the frameworks' own MoE code on four ranks. `make setup test-frameworks` installs them and calls this.

usage: run.py cpu|cuda [PYTEST ARGUMENTS]
"""

import importlib.util
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

if __name__ == "__main__":
    for name in "megatron", "sglang", "torchtitan", "transformers", "vllm":
        if importlib.util.find_spec(name) is None:
            sys.exit(f"{name} is missing; `make setup test-frameworks` installs it")
    # Importing these may start CUDA, which a forked rank could then not use.
    slow = (
        "megatron.core",
        "transformers.models.auto.modeling_auto",
        "epccl.transformers",
        "for_torchtitan",
    )
    main = runpy.run_path(str(HERE.parent / "python/run.py"))["main"]
    sys.exit(main(HERE, slow if sys.argv[1:2] == ["cpu"] else ()))
