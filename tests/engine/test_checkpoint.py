"""save_checkpoint and load_checkpoint."""

import argparse
import contextlib
import ctypes
import io
import json
import math
import pickle
import random
from fractions import Fraction
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.engine.checkpoint.format import fingerprint
from hydraspeed.engine.checkpoint.parts import Part
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.engine.checkpoint.values import numpy_value
from hydraspeed.errors import CheckpointError, ConfigError
from tests.engine import test_sparse
from tests.engine.optimizers import Lamb, MuonAndAdam, OddState
from tests.engine.oracle import STAGES, TwoHeads, build
from tests.engine.test_backward import TiedAndFrozen, head_on_no_rank, summed
from tests.ranks import Ranks

adam = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)


def same_on_every_rank(engine, step, rank, micro):
    # The second head joins late, so at first it has no optimizer state.
    (summed if step >= 3 or not isinstance(engine.module, TwoHeads) else head_on_no_rank)(engine, step, 0, 0)


def work(steps, script=same_on_every_rank, load=None, save=None, **options):
    engine = build(**{"make_optimizer": adam, "seed": 0 if load is None else 7, **options})
    engine.lr_scheduler = torch.optim.lr_scheduler.MultiStepLR(engine.optimizer, [1, 4], 0.5)
    if load:
        engine.load_checkpoint(load)
    for step in range(engine.global_steps, steps):
        script(engine, step, dist.get_rank(), 0)
        engine.step()
    if save:
        engine.save_checkpoint(save)
    return engine.full_state_dict()


@pytest.mark.covering(1)
@pytest.mark.parametrize("model_class", [pytest.param(TwoHeads, marks=pytest.mark.slow), TiedAndFrozen])
@pytest.mark.parametrize("saved_at", STAGES)
def test_loads_at_any_stage_and_rank_count(ranks, tmp_path, saved_at, model_class):
    expected = ranks(2).run(work, 6, stage=saved_at, model_class=model_class)[0]
    ranks(2).run(work, 3, save=tmp_path, stage=saved_at, model_class=model_class)
    for stage in STAGES:
        for size in (1, 2, 3):
            tolerance = 0 if (size, stage) == (2, saved_at) else 1e-5
            resumed = ranks(size).run(work, 6, load=tmp_path, stage=stage, model_class=model_class)[-1]
            torch.testing.assert_close(resumed, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("optimizer", [*test_sparse.OPTIMIZERS, "sparse_adam"])
def test_sparse_optimizers_resume(ranks, tmp_path, optimizer):
    make = test_sparse.OPTIMIZERS.get(optimizer, lambda parameters: torch.optim.SparseAdam(list(parameters)))
    options = {"script": test_sparse.script, "model_class": test_sparse.Tables, "make_optimizer": make}
    ranks(2).run(work, 2, save=tmp_path, **options)
    resumed, unbroken = (
        ranks(2).run(work, 4, load=tmp_path, **options)[0],
        ranks(2).run(work, 4, **options)[0],
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.covering(1)
@pytest.mark.parametrize("saved_at", STAGES)
@pytest.mark.parametrize(
    "make",
    [
        OddState,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (MuonAndAdam, torch.optim.Adafactor)),
    ],
)
def test_optimizer_state_of_any_form_survives(ranks, tmp_path, make, saved_at):
    expected = ranks(2).run(work, 6, stage=saved_at, make_optimizer=make)[0]
    ranks(2).run(work, 4, save=tmp_path, stage=saved_at, make_optimizer=make)
    for size, stage in [(2, saved_at), (1, 0), (3, 3 if saved_at < 3 else "2+offload")]:
        tolerance = 0 if size == 2 else 3e-4 if make is MuonAndAdam else 1e-5
        resumed = ranks(size).run(work, 6, load=tmp_path, stage=stage, make_optimizer=make)[-1]
        torch.testing.assert_close(resumed, expected, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_an_8_bit_optimizer_resumes_bit_for_bit(ranks, tmp_path, stage):
    def adam_8_bit(parameters):
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(parameters, lr=0.01, min_8bit_size=64)

    options = {"make_optimizer": adam_8_bit, "stage": stage}
    ranks(2).run(work, 4, save=tmp_path, **options)
    resumed, unsharded = (
        ranks(2).run(work, 6, load=tmp_path, **options)[1],
        ranks(1).run(work, 6, **options)[0],
    )
    torch.testing.assert_close(resumed, ranks(2).run(work, 6, **options)[1], rtol=0, atol=0)
    torch.testing.assert_close(resumed, unsharded, rtol=0, atol=1e-5)


def test_state_that_each_rank_keeps_for_itself_needs_the_same_ranks(ranks, tmp_path):
    class Counts(Lamb):
        seen = 0

        def step(self):
            self.seen += sum(each.numel() for each in self.param_groups[0]["params"])
            super().step()

        def state_dict(self):
            return super().state_dict() | {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]
            super().load_state_dict(state)

    def check():
        engines = [build(make_optimizer=Counts, stage=stage) for stage in (1, 1, 0)]
        summed(engines[0], 0, 0, 0)
        engines[0].step()
        engines[0].save_checkpoint(tmp_path)
        engines[1].load_checkpoint(tmp_path)
        with pytest.raises(ConfigError, match=r"'seen'.*Resume on 2 ranks"):
            engines[2].load_checkpoint(tmp_path)
        return [engine.optimizer.seen for engine in engines[:2]]

    first, second = ranks(2).run(check)
    assert first[0] == first[1] != second[1] == second[0]


def test_tags_client_state_and_each_ranks_randomness(ranks, tmp_path):
    def draw():
        return torch.rand(1).item(), random.gauss(0, 1), np.random.randn()

    def check():
        engine = build(seed=dist.get_rank())
        with pytest.warns(UserWarning, match="no checkpoint was loaded"):
            assert engine.load_checkpoint(tmp_path) == (None, None)
        engine.save_checkpoint(tmp_path, "unmarked", save_latest=False)
        for folder in (tmp_path, tmp_path / "unmarked"):
            with pytest.raises(CheckpointError, match="'unmarked'"):
                engine.load_checkpoint(folder)
        client = {"epoch": 3, "args": argparse.Namespace(lr=0.1)}
        draw()
        engine.save_checkpoint(tmp_path, "first", client_state=client)
        expected = draw()
        engine.save_checkpoint(tmp_path, 5, save_latest=False)
        assert engine.load_checkpoint(tmp_path) == (str(tmp_path / "first"), client)
        assert draw() == expected
        assert engine.load_checkpoint(tmp_path, tag=5) == (str(tmp_path / "5"), {})
        return expected

    first, second = ranks(2).run(check)
    assert first[0] != second[0]


def test_a_background_save_holds_the_state_of_its_moment(ranks, tmp_path):
    def check():
        engine = build()
        before = engine.full_state_dict()
        engine.save_checkpoint(tmp_path, background=True)
        summed(engine, 0, dist.get_rank(), 0)
        engine.step()
        engine.load_checkpoint(tmp_path)
        return before, engine.full_state_dict()

    torch.testing.assert_close(*ranks(2).run(check)[1], rtol=0, atol=0)


def test_two_engines_save_in_the_background_at_once(ranks, tmp_path):
    def check():
        engines = {tmp_path / str(seed): build(stage=2, seed=seed) for seed in range(2)}
        for _ in range(3):
            for folder, engine in engines.items():
                engine.save_checkpoint(folder, background=True)
        for folder, engine in engines.items():
            engine.wait_for_checkpoint()
            (loaded := build(seed=5)).load_checkpoint(folder)
            torch.testing.assert_close(loaded.full_state_dict(), engine.full_state_dict(), rtol=0, atol=0)

    ranks(2).run(check)


def test_what_cannot_be_right_is_refused(ranks, tmp_path):
    def check():
        engine = build(gas=2)
        with pytest.raises(ConfigError, match="Fraction"):
            engine.save_checkpoint(tmp_path, client_state={"share": Fraction(1, 3)})
        engine.save_checkpoint(tmp_path)
        with pytest.raises(ConfigError, match="another model"):
            build(TiedAndFrozen).load_checkpoint(tmp_path)
        with pytest.raises(ConfigError, match="holds SGD"):
            build(make_optimizer=adam).load_checkpoint(tmp_path)
        with pytest.raises(CheckpointError, match="no checkpoint"):
            engine.load_checkpoint(tmp_path, "absent")

    ranks(2).run(check)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "values.pt"])
def test_loading_runs_no_code_from_the_file(ranks, tmp_path, name):
    ranks(1).run(work, 1, save=tmp_path)
    folder, payload = tmp_path / "global_step1", Payload(tmp_path / "ran")
    if name == "values.pt":
        torch.save(payload, folder / name)
    else:
        (folder / name).write_bytes(pickle.dumps(payload))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][name] = fingerprint(folder / name)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match="not safe"):
        Checkpoint(folder)
    assert not payload.path.exists()


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="format 99"):
        Checkpoint(tmp_path)


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_boxes_cover_exactly_their_range(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    stop = data.draw(st.integers(start, whole.numel()))
    part = Part(whole.shape).add_range(start, whole.flatten()[start:stop])
    assert sum(view.numel() for view in part.views.values()) == stop - start
    for corner, view in part.views.items():
        assert torch.equal(
            view, whole[tuple(slice(at, at + n) for at, n in zip(corner, view.shape, strict=True))]
        )


def test_numpy_values_and_paths_come_back_as_they_went_in(ranks, tmp_path):
    state = {
        "scalars": [np.float64(0.1), np.float32("inf"), np.int8(-3), np.bool_(True), np.str_("é")],
        "when": np.datetime64("2020-02-29"),
        "arrays": (np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(1.5), np.zeros(0, "i4,f2")),
        "random": np.random.RandomState(1).get_state(),
        "args": argparse.Namespace(data=Path("a b/c"), dtype=np.dtype("float16")),
        PureWindowsPath("C:/key"): None,
    }

    def round_trip():
        engine = build()
        engine.save_checkpoint(tmp_path, client_state=state | {"rank": np.int64(dist.get_rank())})
        with pytest.raises(ConfigError, match="without running code"):
            engine.save_checkpoint(tmp_path, client_state={"objects": np.array([print])})
        return engine.load_checkpoint(tmp_path)[1]

    for rank, loaded in enumerate(ranks(2).run(round_trip)):
        assert repr(loaded) == repr(state | {"rank": np.int64(rank)})


def test_a_stored_array_of_objects_is_not_unpickled():
    np.save(npy := io.BytesIO(), np.array([print]))
    with pytest.raises(ValueError, match="allow_pickle"):
        numpy_value(npy.getvalue(), "array")


@pytest.mark.parametrize("background", [False, True])
def test_a_folder_that_is_another_on_each_node_is_refused_at_the_save(tmp_path, background):
    def get_a_disk_of_its_own():
        if dist.get_rank():
            # A mount namespace of this thread's own, in which the folder is a disk of this "node".
            libc, new_namespace, recursively_private = ctypes.CDLL(None), 0x20000, 0x44000
            if libc.unshare(new_namespace) or libc.mount(None, b"/", None, recursively_private, None):
                return None
            assert libc.mount(b"tmpfs", bytes(tmp_path), b"tmpfs", 0, None) == 0
        return True

    def refused():
        with pytest.raises(ConfigError, match=r"Rank 1 sees another .* all nodes share"):
            build().save_checkpoint(tmp_path / "saves", background=background)

    with contextlib.closing(Ranks(2, per_node=1)) as nodes:
        if not all(nodes.run(get_a_disk_of_its_own)):
            pytest.skip("needs the right to make a mount namespace")
        nodes.run(refused)
    assert not list((tmp_path / "saves").iterdir())
