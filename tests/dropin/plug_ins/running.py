"""Runs a script on ranks under `exec`, and alone in a plain process, from servers that have done the imports."""

import json
import os
import runpy
import socket
import sys
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hydraspeed
from hydraspeed.cli.main import main
from hydraspeed.launch.fork_server import ForkServer
from tests.commands import wait_for
from tests.tasks.tiny_models import save_model

SCRIPTS = Path(__file__).with_name("scripts")
MODULES = [
    __name__,
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
    *(f"trl.trainer.{kind}_trainer" for kind in ("sft", "dpo", "grpo")),
]


@dataclass
class Run:
    folder: Path
    statuses: list

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def found(self):
        assert not any(self.statuses), self.output
        return json.loads((self.folder / "rank0.json").read_text())

    @property
    def weights(self):
        assert self.found
        [file] = [*self.folder.glob("*.safetensors"), *self.folder.glob("final/*.safetensors")]
        return load_file(file)

    def ran_on(self, ranks, stage):
        for rank in range(ranks):
            found = self.found and json.loads((self.folder / f"rank{rank}.json").read_text())
            assert (found["engine"], found["ranks"], found["stage"]) == (
                "hydraspeed.dropin.engine",
                ranks,
                stage,
            )
        return self

    def agrees_with(self, other, atol=2e-5, names=("loss", "norms", "generated", "best")):
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=atol, check_dtype=False)
        for name in names:
            expected = other.found.get(name)
            exact = name == "generated" or expected is None
            found = self.found.get(name)
            assert found == (expected if exact else pytest.approx(expected, rel=50 * atol)), (
                name,
                found,
                expected,
            )


def _be_a_process(folder, variables, words):
    os.chdir(folder)
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open("output", os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    if "RANK" in variables:
        status = main(["exec", *words])
    else:
        sys.argv, sys.path[0] = words, str(SCRIPTS)
        try:
            status = runpy.run_path(words[0], run_name="__main__") and 0
        except Exception:
            status = traceback.print_exc() or 1
    sys.stdout.flush()
    os._exit(status)


@pytest.fixture(scope="session")
def script(_sandbox, tmp_path_factory):
    """`script(name, ranks, **options)`. With no ranks it is the oracle, which runs once for the same options."""
    shared = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    answers = Path(hydraspeed.__file__).parent / "dropin" / "imports" / "_path"
    path = {"PYTHONPATH": f"{answers}{os.pathsep}{os.environ['PYTHONPATH']}"}
    ours = ForkServer(shared | path, ["deepspeed", "hydraspeed.dropin.initialize", *MODULES], may_fork=False)
    plain, oracles = ForkServer(shared, MODULES, may_fork=False), {}

    def run(name, ranks, flags=(), **options):
        words = str(SCRIPTS / f"{name}.py"), *flags, json.dumps(options, default=str)
        if not ranks and words in oracles:
            return oracles[words]
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        place |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        each = [place | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)] or [{}]
        server, folder = ours if ranks else plain, tmp_path_factory.mktemp(name)
        assert server.wait_until_ready(300)
        pids = [server.fork(partial(_be_a_process, folder, variables, list(words))) for variables in each]
        statuses = [wait_for(lambda pid=pid: _status(server, pid))[0] for pid in pids]
        done = Run(folder, statuses)
        return done if ranks else oracles.setdefault(words, done)

    yield run
    ours.close()
    plain.close()


def _status(server, pid):
    return None if (status := server.reap(pid)) is None else [status]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Embeddings large enough for `zero.Init` to shard them."""
    folder = tmp_path_factory.mktemp("models")
    for name, is_tied in (("tied", True), ("untied", False)):
        save_model(folder / name, tie_word_embeddings=is_tied, vocab_size=4100)
    save_model(folder / "bytes", tie_word_embeddings=True)
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder / "t5")
    return folder


def config(stage, offload=False, **more):
    """As the Trainer's manual has it."""
    zero = {"stage": stage, "reduce_bucket_size": "auto"}
    if offload:
        zero |= {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    auto = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    return (
        dict.fromkeys(auto.split(), "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": zero} | more
    )
