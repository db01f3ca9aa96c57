"""Names what this Python lacks, before an import fails on it."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036 (it runs on whichever Python make has found)
    sys.exit(f"gpu-check needs Python 3.11 or later, and {sys.executable} is older. Set PYTHON=...")

from benchmarks.gpu_check.arguments import parse
from benchmarks.gpu_check.dependencies import missing, unpack_kit

arguments = parse()
needs = {
    "with_tests": "tests" in arguments.parts,
    "with_hf": any("llama" in each for each in arguments.parts),
}
if missing(**needs):
    unpack_kit()
if names := missing(**needs):
    sys.exit(
        f"gpu-check needs {', '.join(names)}, which {sys.executable} lacks. PYTHON=... picks another, and "
        "make gpu-kit, on a machine with a network, builds wheels to bring along, in gpu-kit/ or $GPU_KIT."
    )

from benchmarks.gpu_check.main import main  # noqa: E402

sys.exit(main(arguments))
