"""`exec --autotuning` finds a script's fastest sizes, keeps its batch, and leaves its folders as they were."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from hydraspeed.dropin.tuning.space import GAS, MBS, Space
from hydraspeed.errors import ConfigError
from tests.commands import COLD, Process, lines, run, snapshot, wait_for
from tests.tasks.tiny_models import save_model

# A pass costs a fixed time, and sizes above `--fits` run out of memory.
SCRIPT = """
import argparse, json, os, pathlib, time
import deepspeed, safetensors.torch, torch

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
for name, default in {"local_rank": 0, "mbs": 1, "fits": 99, "steps": 20, "norm": 0, "wait": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
given = parser.parse_args()
model = torch.nn.Sequential(torch.nn.Linear(3, 3), *[torch.nn.BatchNorm1d(3)] * given.norm)
engine, *_ = deepspeed.initialize(given, model, torch.optim.SGD(model.parameters(), 0.1))
os.makedirs("out/new", exist_ok=True)
print("began", file=open("out/log.txt", "a"), flush=True)
if not engine.global_rank:
    torch.save({}, "out/weights.pt")
    safetensors.torch.save_file({}, "out/new/first.safetensors")
    os.remove("out/stale")
engine.save_checkpoint("out")
engine.save_checkpoint("out/unfinished")
if not engine.global_rank:
    os.rename("out/unfinished", "out/renamed")
time.sleep(given.wait)
while engine.global_steps < given.steps:
    loss = engine(torch.randn(given.mbs, 3)).sum()
    if given.mbs > given.fits:
        raise torch.OutOfMemoryError("out of memory")
    time.sleep(0.02)
    engine.backward(loss)
    engine.step()
pathlib.Path("out/done").write_text(json.dumps([given.mbs, *engine.get_batch_info()]))
"""
MAPPED = {"enabled": True, "arg_mappings": {MBS: "--mbs"}}


@pytest.fixture
def tune(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "out").mkdir()
    for name in ("log.txt", "weights.pt", "stale"):
        (tmp_path / "out" / name).write_text("earlier\n")

    def command(*arguments, mode="tune", block=MAPPED, mbs=1, ranks=2):
        config = {
            "train_batch_size": 12 * ranks,
            MBS: mbs,
            "zero_optimization": {"stage": 1},
            "autotuning": block,
        }
        (tmp_path / "ds.json").write_text(json.dumps(config))
        flags = ["--autotuning", mode, "--num_gpus", ranks]
        return "exec", *flags, "train.py", "--deepspeed_config", "ds.json", "--mbs", mbs, *arguments

    return command


def statuses(folder):
    return {line["mbs"]: line["status"] for line in lines(folder / "autotuning_results" / "trials.jsonl")}


@pytest.mark.slow
@pytest.mark.full
def test_the_winner_is_the_largest_size_that_fits_and_trials_leave_nothing(tune, tmp_path):
    before = snapshot(tmp_path / "out")
    outcome = run(*tune("--fits", 4, block=MAPPED | {"tuner_type": "random"}), cwd=tmp_path).ok()
    assert snapshot(tmp_path / "out") == before
    assert not [each for each in (tmp_path / "out").iterdir() if each.is_dir()]
    assert re.search("mbs +gas +batch +status +samples/s", outcome.output)
    assert "no effect here: tuner_type" in outcome.output
    found = statuses(tmp_path)
    assert list(found) == [1, 2, 3, 4, 6, 12] and (found[4], found[6]) == ("ok", "oom")
    assert "skipped" in found.values()
    command = shlex.split((tmp_path / "autotuning_results" / "cmd_optimal.txt").read_text())[3:]
    assert command == outcome.printed_command()
    run(*command, cwd=tmp_path).ok()
    assert json.loads((tmp_path / "out" / "done").read_text()) == [4, 24, 4, 3]


@pytest.mark.slow
def test_run_trains_once_with_the_winner_though_the_given_size_does_not_fit(tune, tmp_path):
    block = MAPPED | {"min_train_micro_batch_size_per_gpu": 6, "end_profile_step": 4}
    run(*tune("--fits", 6, mode="run", mbs=12, block=block, ranks=1), cwd=tmp_path).ok()
    assert statuses(tmp_path) == {6: "ok", 12: "oom"}
    assert json.loads((tmp_path / "out" / "done").read_text()) == [6, 12, 6, 2]
    assert (tmp_path / "out" / "log.txt").read_text() == "earlier\nbegan\n"


@pytest.mark.slow
def test_a_script_that_does_not_follow_its_config_is_refused(tune, tmp_path):
    outcome = run(*tune(mode="run", block={"enabled": True}, ranks=1), cwd=tmp_path)
    assert outcome.status == 2 and "arg_mappings" in outcome.output
    assert not (tmp_path / "out" / "done").exists()


@pytest.mark.slow
def test_batch_norm_keeps_its_size(tune, tmp_path):
    run(*tune("--norm", 1, mbs=3, ranks=1), cwd=tmp_path).ok()
    assert [mbs for mbs, status in statuses(tmp_path).items() if status != "skipped"] == [3]


@pytest.mark.slow
def test_a_signal_in_mid_trial_leaves_nothing(tune, tmp_path):
    before = snapshot(tmp_path / "out")
    with Process(*tune("--wait", 600), cwd=tmp_path) as command:
        wait_for((tmp_path / "out" / "latest").exists)
        with (tmp_path / "out" / "log.txt").open("a") as log:
            log.write("another job's line\n")
        before[tmp_path / "out" / "log.txt"] += b"another job's line\n"
        command.process.terminate()
        assert command.finish().status == 143, command.finish().output
    assert snapshot(tmp_path / "out") == before


@pytest.mark.slow
def test_a_trainer_script_needs_no_mappings(tmp_path, manuals_lines):
    (tmp_path / "train.py").write_text(
        "import datasets, torch, transformers\n"
        "[given] = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('model')\n"
        "data = [dict.fromkeys(('input_ids', 'labels'), torch.arange(8))] * 64\n"
        "datasets.Dataset.from_dict({'a': [1]}).to_json(f'kept{given.process_index}.jsonl')\n"
        "stop = transformers.EarlyStoppingCallback()\n"
        "transformers.Trainer(model, given, train_dataset=data, eval_dataset=data[:4], callbacks=[stop]).train()\n"
    )
    save_model(tmp_path / "model")
    config = {MBS: "auto", GAS: "auto", "train_batch_size": "auto", "zero_optimization": {"stage": [1, 3]}}
    (tmp_path / "ds_config.json").write_text(json.dumps(config))
    tuning, training = (line.split()[3:] for line in sorted(manuals_lines))
    sizes = ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 4]
    best = ["--eval_strategy=steps", "--eval_steps=1", "--save_steps=1", "--load_best_model_at_end"]
    (tmp_path / "kept0.jsonl").write_text("earlier")
    outcome = run(*tuning, "--output_dir=out", *best, *sizes, program=COLD, cwd=tmp_path).ok()
    assert not (tmp_path / "out").exists()
    assert [each.read_text() for each in tmp_path.glob("kept*")] == ["earlier"]
    trials = lines(tmp_path / "autotuning_results" / "trials.jsonl")
    assert {line["batch_size"] for line in trials} == {8}
    assert {line["status"] for line in trials if "stage=3" in line["overrides"]} == {"skipped"}
    assert sum(line["status"] == "ok" for line in trials) > 1
    winner = json.loads((tmp_path / "autotuning_results" / "ds_config_optimal.json").read_text())
    expected = [
        "--per_device_train_batch_size",
        str(winner[MBS]),
        "--gradient_accumulation_steps",
        str(4 // winner[MBS]),
    ]
    assert outcome.printed_command()[-4:] == expected
    shutil.copy(tmp_path / "autotuning_results" / "ds_config_optimal.json", tmp_path / "ds_config.json")
    run(*training, *expected, *best, "--max_steps=2", cwd=tmp_path).ok()
    assert (tmp_path / "out" / "checkpoint-2" / "zero_to_fp32.py").exists()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"autotuning": {"enabled": False}}, "autotuning.enabled"),
        ({"autotuning": {"metric": "forward"}}, "autotuning.metric"),
        ({"autotuning": {"arg_mapings": {}}}, "Did you mean 'arg_mappings'"),
        ({"autotuning": {"arg_mappings": {"lr": "--lr"}}}, "'lr' is not tuned"),
        ({"autotuning": {"start_profile_step": 7}}, "end_profile_step"),
        ({"autotuning": {"max_train_batch_size": 8}}, "The global batch is 24"),
        ({"zero_optimization": {"stage": [4]}}, "stages"),
        ({MBS: [5, 7]}, "divides a rank's 12"),
        ({"gradient_cliping": 1}, "gradient_clipping"),
    ],
)
def test_bad_blocks_are_refused(tmp_path, config, expected):
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=expected):
        Space(["train.py", "--deepspeed_config", str(path)]).candidates(3, 4, 2, 0)


@pytest.mark.parametrize(
    "words",
    ["--deepspeed {}", "--deepspeed --deepspeed_config {} --mbs 1", "--mbs=1 --ds={} --data data.json"],
)
def test_the_config_is_found_in_the_command_and_replaced(tmp_path, words):
    zero = {"offload_optimizer": {"device": "cpu"}}
    (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero, "autotuning": MAPPED}))
    space = Space(["train.py", *words.format(path).split()])
    assert space.stages == [1, 2, 3]
    command = " ".join(space.command(Path("new.json"), 1, space.candidates(3, 4, 2, 0)[1], is_trainers=False))
    wanted = words.format("new.json").replace("1", "2") + ("" if "mbs" in words else " --mbs 2")
    assert command == f"train.py {wanted}"


def test_a_command_without_a_config_is_refused():
    with pytest.raises(ConfigError, match="among the script's arguments"):
        Space([sys.argv[0], "--deepspeed"])
