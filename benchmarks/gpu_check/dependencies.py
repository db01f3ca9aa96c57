"""What the check needs, and how it gets what this Python lacks from the kit."""

import atexit
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from benchmarks.gpu_check.arguments import ROOT

KIT = Path(os.environ.get("GPU_KIT") or ROOT / "gpu-kit")
# Large, or tied to the machine's CUDA or to its transformers.
TAKEN_FOR_GRANTED = {
    *("torch", "numpy", "safetensors", "pyarrow"),
    *("transformers", "huggingface-hub", "accelerate", "peft"),
}
# What tests/conftest.py and the pytest settings need. The rest of the `dev` extra serves other tests.
_FOR_TESTS = ["pytest", "pytest-timeout", "hypothesis"]


def requirements(with_tests: bool, with_hf: bool) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    # No part quantizes, and that wheel alone would fill most of the kit.
    for_hf = [each for each in project["optional-dependencies"]["hf"] if not each.startswith("bitsandbytes")]
    return [*project["dependencies"], *_FOR_TESTS * with_tests, *for_hf * with_hf]


def missing(with_tests: bool, with_hf: bool) -> list[str]:
    names = [re.split(r"[^\w.-]", each)[0] for each in requirements(with_tests, with_hf)]
    is_built_in = {"backports.zstd": sys.version_info >= (3, 14)}
    return [name for name in names if not (is_built_in.get(name) or any(metadata.distributions(name=name)))]


def unpack_kit() -> None:
    """Into a folder that lasts as long as this command, and comes first for it and for all that it starts."""
    if not (wheels := sorted(KIT.glob("*.whl"))):
        return
    site = tempfile.mkdtemp(prefix="gpu-kit-")
    atexit.register(shutil.rmtree, site, ignore_errors=True)
    words = [
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "--no-cache-dir",
        "--target",
        site,
    ]
    pip = subprocess.run([sys.executable, "-m", "pip", *words, *wheels], capture_output=True, text=True)
    if pip.returncode:
        python = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"{pip.stderr}gpu-check cannot use {KIT}. For this Python: make gpu-kit ARGS=--python={python}"
        )
    sys.path.insert(0, site)
    importlib.invalidate_caches()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
