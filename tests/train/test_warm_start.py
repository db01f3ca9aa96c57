"""`init.path`: what is taken over, what is named, and what is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.commands import ROOT, here, metrics, on, weights
from tests.experiments import Classifier, command, oracle

STILL = ["trainer.steps=1", "optim.lr=0", "seed=5"]


@pytest.fixture(scope="module")
def first(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    on(ranks(2), *command(Classifier, folder, "trainer.steps=3", "optim.momentum=0.9", "zero.stage=2")).ok()
    state, files = weights(folder), {}
    (folder / "sharded").mkdir()
    for number, name in enumerate(state):
        files[name] = f"model-{number}.safetensors"
        save_file({name: state[name].double()}, folder / "sharded" / files[name])
    (folder / "sharded" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "how"),
    [
        ("", "zero.stage=0"),
        ("checkpoints/step-00000003", "zero.stage=3"),
        ("exported/model.safetensors", "zero.stage=3"),
        ("exported", "zero.stage=2 precision=bf16 half_weights=true"),
        ("sharded", "zero.stage=1 ema.decay=0.5"),
    ],
)
def test_each_kind_of_source_gives_its_weights(first, ranks, tmp_path, source, how):
    output = (
        on(ranks(3), *command(Classifier, tmp_path, *STILL, *how.split(), f"init.path={first / source}"))
        .ok()
        .output
    )
    assert "Warning" not in output
    torch.testing.assert_close(weights(tmp_path), weights(first), rtol=0, atol=0)


def test_what_differs_is_named_and_the_rest_is_loaded(first, ranks, tmp_path):
    state = weights(first)
    state["spare"] = state.pop("0.bias")
    save_file(state, tmp_path / "w.safetensors")
    words = command(
        Classifier,
        tmp_path / "run",
        *STILL,
        "zero.stage=3",
        f"init.path={tmp_path / 'w.safetensors'}",
        outputs=5,
    )
    output = on(ranks(2), *words).ok().output
    for text in ("anew: 0.bias", "2.weight is (3, 6) there and (5, 6) here", "left out: spare"):
        assert text in output
    torch.manual_seed(5)
    fresh = Classifier(outputs=5).build_model().state_dict()
    kept = {name: each for name, each in state.items() if name[0] in "01"}
    torch.testing.assert_close(weights(tmp_path / "run"), fresh | kept, rtol=0, atol=0)


@pytest.mark.slow
def test_all_goes_on_with_the_new_settings_and_resumes_without_its_start(first, ranks, tmp_path):
    start, run = shutil.copytree(first, tmp_path / "start"), tmp_path / "run"
    common = ["optim.momentum=0.9", "batch.size=7", "zero.stage=3"]
    on(
        ranks(3), *command(Classifier, run, *common, f"init.path={start}", "init.load=all", "trainer.steps=5")
    ).ok()
    shutil.rmtree(start)
    on(
        ranks(2), *command(Classifier, run, *common, f"init.path={start}", "init.load=all", "trainer.steps=6")
    ).ok()
    on(ranks(1), *command(Classifier, run, *common, "trainer.steps=7")).ok()
    expected = oracle(Classifier(), 7, sizes=[10] * 3 + [7] * 4, momentum=0.9)[-1]
    torch.testing.assert_close(weights(run), expected.state_dict())
    assert [line["step"] for line in metrics(run)] == [4, 5, 6, 7]
    assert "init.path was" in on(ranks(1), *command(Classifier, run, *common, f"init.path={first}")).output


def test_all_takes_the_new_rate_and_momentum(first, ranks, tmp_path):
    on(
        ranks(2),
        *command(
            Classifier, tmp_path, f"init.path={first}", "init.load=all", "trainer.steps=4", "optim.lr=1e-3"
        ),
    ).ok()
    moved = torch.cat([(each - weights(first)[name]).flatten() for name, each in weights(tmp_path).items()])
    assert moved.norm().item() == pytest.approx(
        1e-3 * min(1, metrics(tmp_path)[0]["train/grad_norm"]), rel=1e-2
    )


@pytest.mark.slow
def test_refusals(first, ranks, tmp_path):
    save_file({"encoder.weight": torch.ones(2)}, tmp_path / "other.safetensors")
    torch.save({}, tmp_path / "model.pt")
    (tmp_path / "cut.safetensors").write_bytes((first / "exported" / "model.safetensors").read_bytes()[:-9])
    cases = {
        f"init.path={tmp_path / 'other.safetensors'}": "fits the model",
        f"init.path={tmp_path / 'othre.safetensors'}": "Did you mean",
        f"init.path={tmp_path / 'model.pt'}": "safetensors.torch.save_file",
        f"init.path={tmp_path / 'cut.safetensors'}": "not a whole safetensors file",
        f"init.path={tmp_path}": "Name the file",
        f"init.path={ROOT / 'docs'}": "holds no checkpoint",
        f"init.path={first / 'exported'} init.load=all": "holds only weights",
        f"init.path={first} init.load=all trainer.steps=3": "continues after step 3",
        f"init.path={first} init.load=all +task.outputs=4": "init.load=weights takes",
        "init.load=all": "no effect without init.path",
    }
    for words, message in cases.items():
        outcome = on(ranks(2), *command(Classifier, tmp_path / "run", *words.split()))
        assert (outcome.status, message in outcome.output) == (2, True), outcome.output
    assert "does not exist" in here(*command(Classifier, tmp_path / "new", "init.path=nowhere")).output
    assert not (tmp_path / "new").exists()
