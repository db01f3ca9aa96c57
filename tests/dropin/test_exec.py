"""`exec` runs a script as Python would, and as DeepSpeed's launcher would."""

import json
import signal
import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file

from hydraspeed.dropin.launcher.flags import interpret, make_parser
from hydraspeed.errors import ConfigError
from tests.commands import COLD, Process, here, run, wait_for

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
TRAINING = """
    import json, os, pathlib, sys
    import deepspeed, torch

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    engine, *_ = deepspeed.initialize(model=model, config=sys.argv[-1])
    engine.backward(engine(torch.tensor([1.0 + int(os.environ["LOCAL_RANK"])], device=engine.device)).sum())
    engine.step()
    found = [sys.argv[1:], os.environ["LOCAL_SIZE"], model.weight.item()]
    pathlib.Path(f"{engine.global_rank}.json").write_text(json.dumps(found))
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="script.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return name

    return write


def test_the_script_is_the_main_module_and_the_real_package_is_not_imported(script, tmp_path):
    script("raise SystemExit('the real one')", "site/deepspeed/__init__.py")
    script("value = 7", "code/neighbour.py")
    text = """
        import atexit, importlib.metadata, multiprocessing, os, subprocess, sys
        import deepspeed.runtime.pipe.module, neighbour

        def child():
            print("spawned", deepspeed.__version__, flush=True)

        if __name__ == "__main__":
            print(sys.argv, neighbour.value, os.environ["LOCAL_RANK"], "torch" in sys.modules)
            print(importlib.metadata.version("deepspeed"), flush=True)
            (process := multiprocessing.get_context("spawn").Process(target=child)).start()
            process.join()
            subprocess.run([sys.executable, "-c", "import deepspeed.zero; print(deepspeed.__doc__)"])
            atexit.register(lambda: print(sys.modules["__main__"].child is child))
    """
    words = [script(text, "code/main.py"), "--version", "--num_gpus", "3", "--", "-h"]
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{':'.join(sys.path)}"}
    assert run("exec", *words, cwd=tmp_path, env=env).ok().output.splitlines() == [
        f"{words} 7 0 False",
        "0.20.3",
        "spawned 0.20.3",
        "hydraspeed's answer to deepspeed.",
        "True",
    ]


@pytest.mark.parametrize(
    "text", ["def f():\n    1 / 0\nf()", "import sys\nsys.exit('no data')", "raise SystemExit(7)", "def f(:"]
)
def test_a_failure_looks_as_it_does_under_python(script, tmp_path, text):
    ours, pythons = (
        run("exec", script(text), program=COLD, cwd=tmp_path),
        run("script.py", program=[sys.executable], cwd=tmp_path),
    )
    assert ours == pythons
    assert ours.status


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "SCRIPT is required"),
        (["nothing.py"], "no file 'nothing.py'"),
        (["--num_gpus", "0", __file__], "at least 1"),
        (["--num_gpus=2", __file__], "torchrun has done that"),
        (["--include", "localhost:0", __file__], "--include starts ranks"),
        (["--autotuning", "tune", __file__], "--autotuning starts ranks"),
        (["--hostfile=hosts", __file__, "a b"], f"-m hydraspeed exec {__file__} 'a b'"),
        (["--num_nodes=3", "--num_gpus=8", __file__], "srun --nodes 3 --ntasks-per-node 8 python -m"),
        (["--no_ssh", "--master_addr=first", __file__], "--rdzv-endpoint first:29500"),
        (["--bind_cores_to_rank", __file__], "srun --cpu-bind"),
    ],
)
def test_bad_commands_are_refused(monkeypatch, words, expected):
    monkeypatch.setenv("LOCAL_RANK", "0")
    outcome = here("exec", *words)
    assert outcome.status == 2
    assert expected in outcome.output


@pytest.mark.parametrize(
    ("flags", "visible", "expected"),
    [
        ("--include localhost:3,1", "0,1,2,3", (2, "1,3")),
        ("--include=localhost", "4,5", (2, "4,5")),
        ("--exclude localhost:0", "0,1,2", (2, "1,2")),
        ("--master_port 1234", "0,1,2", (3, "0,1,2")),
        ("--no_local_rank", "", (1, None)),
        ("-i localhost:4,5,6", "", (3, None)),
        ("--module", "0,1", (None, None)),
        ("--include localhost:2", "0,1", "there is no GPU 2"),
        ("--include localhost:a", "0,1", "not of the form"),
        ("--include other:0", "0,1", "torchrun --nnodes"),
        ("--include a:0@b:0", "0,1", "several hosts"),
        ("--exclude localhost", "0,1", "leaves no GPU"),
        ("--include localhost:0 --num_gpus 1", "0,1", "Keep one"),
        ("--master_port 70000", "", "from 1 to 65535"),
    ],
)
def test_the_launchers_flags_choose_the_gpus(monkeypatch, flags, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible.split(",")) * bool(visible))
    words = [*flags.split(), __file__]
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            interpret(make_parser().parse_args(words), words)
    else:
        launch = interpret(make_parser().parse_args(words), words)
        assert (launch.ranks, launch.variables.get("CUDA_VISIBLE_DEVICES")) == expected


@pytest.mark.slow
def test_a_module_runs_on_the_included_ranks_at_the_given_port(script, tmp_path):
    script(
        "import os, sys, deepspeed\nprint(__name__, sys.argv[1:], os.environ['MASTER_PORT'])", "pack/train.py"
    )
    flags = "--include localhost:0,1 --master_port 29123 --no_local_rank --enable_each_rank_log logs --module"
    assert run("exec", *flags.split(), "pack.train", "-x", cwd=tmp_path).ok().output == ""
    assert [each.read_text() for each in tmp_path.glob("logs/**/stdout.log")] == [
        "__main__ ['-x'] 29123\n"
    ] * 2
    assert "no module 'nothing'" in run("exec", "--module", "nothing", cwd=tmp_path).output


@pytest.mark.slow
def test_accelerate_launch_reads_its_config_file(script, tmp_path, manuals_lines):
    text = """
        import accelerate, torch

        accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2, 2)
        loader = torch.utils.data.DataLoader(range(8), 2)
        engine = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)[0]
        found = type(engine).__module__, accelerator.num_processes, engine.zero_optimization_stage()
        accelerator.print("found", *found, engine.get_batch_info(), engine.bfloat16_enabled())
    """
    lines = ["compute_environment: LOCAL_MACHINE", "distributed_type: DEEPSPEED", "mixed_precision: bf16"]
    lines += ["num_processes: 2", "deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 4}"]
    script("\n".join([*lines, "main_process_port: 0"]), "zero3.yaml")
    script(text, "train.py")
    words = manuals_lines[0].split()[3:]
    assert (
        "found hydraspeed.dropin.engine 2 3 (16, 2, 4) True"
        in run(*words, program=COLD, cwd=tmp_path).ok().output
    )
    assert "launcher standard" in run(*words[:-1], "--num_machines=2", "train.py", cwd=tmp_path).output


@pytest.mark.slow
def test_the_manuals_commands_train_on_two_ranks(script, tmp_path, manuals_lines):
    script(TRAINING, "train.py")
    script('{"optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 0}', "ds_config.json")
    for line in manuals_lines:
        program, *words = line.split()
        run(*words, program=TORCHRUN if program == "torchrun" else [sys.executable], cwd=tmp_path).ok()
        for rank in range(2):
            flags, result = (
                [f"--local_rank={rank}"] if "--num_gpus" in line else [],
                tmp_path / f"{rank}.json",
            )
            assert json.loads(result.read_text()) == [[*flags, *words[-2:]], "2", -1.5]
            result.unlink()


@pytest.mark.full
@pytest.mark.slow
def test_transformers_loads_a_model_sharded_and_saves_it_from_one_rank(script, tmp_path):
    text = """
        import deepspeed, torch, transformers
        from transformers.integrations import HfDeepSpeedConfig

        config = {"zero_optimization": {"stage": 3}}
        switch = HfDeepSpeedConfig(config)
        model = transformers.AutoModelForCausalLM.from_pretrained("before")
        head = model.lm_head.weight
        assert 2 * head.ds_tensor.numel() == head.ds_numel
        deepspeed.initialize(model=model, config=config)
        with deepspeed.zero.GatheredParameters(model.parameters()):
            if deepspeed.comm.get_rank() == 0:
                model.save_pretrained("after")
    """
    import transformers

    sizes = {"vocab_size": 300, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path / "before")
    run("exec", "--num_gpus", 2, script(text), cwd=tmp_path).ok()
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("status", [1, 7])
def test_one_ranks_failure_ends_the_others_and_gives_the_status(script, tmp_path, status):
    text = f"import os, sys, time\nsys.exit({status}) if os.environ['RANK'] == '1' else time.sleep(600)"
    assert run("exec", "--num_gpus", 2, script(text), cwd=tmp_path).status == status


@pytest.mark.slow
def test_with_num_gpus_the_working_directory_is_on_the_path(script, tmp_path):
    script("print('found')", "package.py")
    outcome = run("exec", "--num_gpus", 1, script("import package", "scripts/train.py"), cwd=tmp_path)
    assert outcome.ok().output == "found\n"


@pytest.mark.slow
def test_a_signal_reaches_the_ranks(script, tmp_path):
    text = "import os, time\nopen(os.environ['RANK'], 'w').close()\ntime.sleep(600)"
    with Process("exec", "--num_gpus", 2, script(text), cwd=tmp_path) as command:
        wait_for(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
        command.process.terminate()
        assert command.finish().status == 128 + signal.SIGTERM
