"""What the scripts share: their options, and the record of how they ran."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace


def options(**defaults):
    given = json.loads(sys.argv[-1])
    assert given.keys() <= {"config", "model", *defaults}
    return SimpleNamespace(**{"config": None} | defaults | given)


def record(accelerator, engine, **more):
    found = {"engine": type(engine).__module__, "ranks": accelerator.num_processes}
    if hasattr(engine, "zero_optimization_stage"):
        found |= {"stage": engine.zero_optimization_stage(), "half": engine._engine.settings.half_weights}
        found |= {"optimizer": type(engine.optimizer).__name__}
    Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(found | more))
