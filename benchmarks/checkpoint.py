"""How long a save holds up training: in the background, against blocking."""

import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from benchmarks.contenders import engine_for, two_losses

ROUNDS, STEPS_AFTER = 5, 4


def measure(folder: Path) -> None:
    device = harness.join()
    engine = engine_for("hydraspeed", harness.transformer(device, width=768))

    def train() -> None:
        for step in range(STEPS_AFTER):
            engine.backward(sum(two_losses(engine, harness.tokens(step, device))))
            engine.step()

    def train_until_saved() -> None:
        train()
        engine.wait_for_checkpoint()

    def in_background(tag: str) -> tuple[float, float]:
        return harness.timed(partial(engine.save_checkpoint, folder, tag, background=True)), harness.timed(
            train_until_saved
        )

    train()
    first_call, _ = in_background("first")
    size = sum(path.stat().st_size for path in (folder / "first").iterdir())
    rows = []
    for number in range(ROUNDS):
        blocking = harness.timed(partial(engine.save_checkpoint, folder, f"blocking-{number}"))
        undisturbed = harness.timed(train)
        call, beside = in_background(f"background-{number}")
        rows.append((blocking, call, call + beside - undisturbed))
    blocking = statistics.median(row[0] for row in rows)
    harness.say(f"Saving {size / 1e6:.0f} MB takes {1e3 * blocking:.0f} ms when blocking. Against that")
    harness.report("the pause of a background save", [row[1] / row[0] for row in rows], at_most=0.3)
    harness.report("the pause of the first, which allocates its copy", [first_call / blocking])
    harness.report(
        "the pause, plus the slowing of the steps beside the write", [row[2] / row[0] for row in rows]
    )


if __name__ == "__main__":
    if harness.is_rank():
        measure(Path(sys.argv[1]))
    else:
        # Not the temporary folder, which may lie in memory.
        scratch = tempfile.mkdtemp(dir=harness.ROOT / "outputs")
        try:
            harness.launch("benchmarks.checkpoint", scratch)
        finally:
            shutil.rmtree(scratch)
