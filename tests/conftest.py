import gc
import os
import signal
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.covering import mark_the_rest
from tests.ranks import Ranks

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _sandbox(tmp_path_factory):
    """No test touches the user's W&B account or caches."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(home / name))
        patch.setenv("HYDRASPEED_TEST_HISTORY", str(home / "history"))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def ranks(_sandbox):
    """`ranks(n)` is the warm group of that size."""
    yield from _warm_groups(on_gpus=False)


@pytest.fixture(scope="session")
def gpus(_sandbox):
    """The same, with a simulated GPU for each rank."""
    if torch.version.cuda:
        pytest.skip("the simulated GPU needs a build of torch without CUDA")
    yield from _warm_groups(on_gpus=True)


def _warm_groups(on_gpus):
    groups = {}
    yield lambda size, per_node=None: groups.setdefault((size, per_node), Ranks(size, per_node, on_gpus))
    for group in groups.values():
        group.close()


@pytest.fixture
def manuals_lines(request):
    """The lines that `manual.ELSEWHERE` leaves to this test, which fails unless it runs them all."""
    from tests import manual

    lines = manual.left_to(f"{request.path.relative_to(Path(__file__).parent)}::{request.node.originalname}")
    history = Path(os.environ["HYDRASPEED_TEST_HISTORY"])
    history.write_text("")
    yield lines
    assert lines
    assert not manual.not_run(lines, history.read_text())


def pytest_sessionstart():
    # OpenMP's threads spin while they wait for each other, and the ranks keep the cores busy.
    torch.set_num_threads(1)
    # Under nohup, the commands that tests hang up on would inherit the ignoring. A handler is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # Before -m and -k leave any out.
def pytest_collection_modifyitems(items):
    mark_the_rest(items)
    # For make test-slow. A file's tests may share a cluster or an install. The launcher's mostly wait, so they
    # take one process from the start, and leave the cores to the other.
    items.sort(key=lambda item: item.path.parent.name != "launch")
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("launch" if item.path.parent.name == "launch" else item.path.stem)
        )


def pytest_collection_finish():
    gc.freeze()  # As in the ranks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
