"""compile=true computes what the plain model does. The compiler's first run takes most of a minute."""

import pytest
import torch

from tests.commands import on, run
from tests.covering import in_full
from tests.engine.oracle import STAGES
from tests.stalling import stall
from tests.toy import Toy
from tests.train.test_accumulation import PLAIN, assert_matches, oracle

pytestmark = pytest.mark.slow
COMPILED = [*PLAIN, "compile=true", "batch.size=7", "batch.mbs=2", "backward=retain_graph"]


class CompilesLate(Toy):
    """In a later step, where only a beat counts as progress, with a compiler that outlasts the timeout."""

    def losses(self, model, batch):
        if self.passes == 4 and model.training:
            torch.compile(lambda x: x + 1, backend=lambda graph, _: stall("compute", 5) or graph)(
                torch.ones(1)
            )
        return super().losses(model, batch)


def test_compiling_is_no_hang(tmp_path):
    words = [*PLAIN, f"task._target_={__name__}.CompilesLate", "batch.size=8", "batch.mbs=2"]
    run(*words, "launch.timeout_s=3", "launch.max_restarts=0", f"output_dir={tmp_path}").ok()
    assert_matches(tmp_path, oracle(8))


@pytest.mark.parametrize(
    ("stage", "recompute"),
    [
        (STAGES[2], False),
        (3, True),
        *in_full((0, True), (3, False)),
    ],
)
def test_with_accumulation_retained_graphs_recomputation_and_sharding(ranks, tmp_path, stage, recompute):
    def compiled_graphs():
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    before = ranks(2).run(compiled_graphs)[0]
    on(
        ranks(2),
        *COMPILED,
        f"zero.stage={stage}",
        f"backward.recompute={recompute}",
        f"output_dir={tmp_path}",
    ).ok()
    assert ranks(2).run(compiled_graphs)[0] > before
    assert_matches(tmp_path, oracle(7))
