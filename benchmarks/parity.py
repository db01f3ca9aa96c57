"""One script under DeepSpeed and hydraspeed, with only the import changed: how far do the weights differ?

Arguments choose the ZeRO stages; the default is all four.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import ROOT, launch, report, say

SCRIPT = ROOT / "tests" / "engine" / "drop_in_script.py"
OUR_IMPORT = "import hydraspeed as deepspeed"
LIMIT = 1e-5
# Adam hides a wrongly scaled gradient, and SGD shows it.
OPTIMIZERS = {
    "Adam": {"lr": 0.01, "weight_decay": 0.1, "torch_adam": True},
    "SGD": {"lr": 0.3, "momentum": 0.9},
}


def config(stage: int, optimizer: str) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        # Within the range of this script's gradient norms, so that some steps are clipped and some are not.
        "gradient_clipping": 1.5,
        "optimizer": {"type": optimizer, "params": OPTIMIZERS[optimizer]},
        "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "total_num_steps": 12}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4},
        "zero_allow_untested_optimizer": True,
    }


def weights_under(import_line: str, configs: list[dict[str, Any]]) -> list[dict[str, torch.Tensor]]:
    source = SCRIPT.read_text()
    assert source.count(OUR_IMPORT) == 1
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("script.py").write_text(source.replace(OUR_IMPORT, import_line))
        paths = [Path(f"{index}.json") for index in range(len(configs))]
        for path, values in zip(paths, configs, strict=True):
            path.write_text(json.dumps(values))
        launch("script", "--configs", *map(str, paths))
        return [torch.load(path.with_suffix(".pt")) for path in paths]


def main() -> int:
    cases = [(int(stage), optimizer) for stage in sys.argv[1:] or "0123" for optimizer in OPTIMIZERS]
    configs = [config(*case) for case in cases]
    ours, theirs = (weights_under(line, configs) for line in (OUR_IMPORT, "import deepspeed"))
    say("Largest difference from DeepSpeed's weights after 9 steps (fp32, 2 ranks, gas 2, clipping)")
    missed = False
    for (stage, optimizer), our, their in zip(cases, ours, theirs, strict=True):
        largest = torch.cat([(our[name] - their[name]).flatten() for name in their]).abs().max().item()
        report(f"stage {stage}, {optimizer}", [largest], at_most=LIMIT)
        missed |= not largest <= LIMIT
    return missed


if __name__ == "__main__":
    sys.exit(main())
