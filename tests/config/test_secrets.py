"""Every secret here is made up, and has `hush` in it unless its form rules that out."""

import json
import shutil
import stat
import subprocess

import pytest
import yaml
from safetensors.torch import save_file

import hydraspeed
from hydraspeed.config.command import Command
from hydraspeed.config.secrets import redact, scrub
from hydraspeed.tracking.events import Events
from tests.commands import ROOT, here, run, summary, weights
from tests.tasks.tiny_models import save_model, write_chats
from tests.toy import Toy

RANDOM, NUMBER = "Zq8vT3kLm0Xw7RbN5cYp2HdJ", 80417253
BY_FORM = [
    "https://me:hush-1@data.invalid/a.txt",
    "postgresql://me:hu/s#h@hush@db.invalid:5432/x",
    "redis://:hush-2@db.invalid",
    "https://hush-3@git.invalid/a.git",
    "https://hush-4:x-oauth-basic@git.invalid/a.git",
    "https://data.invalid/a?token=hush-5",
    "https://data.invalid/a?v=2&sig=hush%2F6",
    "https://data.invalid/a?code=hush-7",
    "https://data.invalid/a#access_token=hush-8",
    f"https://hooks.invalid/services/{RANDOM}",
    "me:hush-9@tcp(db.invalid)/x",
    "host=db.invalid password=hush-10 user=me",
    "Server=db.invalid;Pwd=hush-11;",
    "Authorization: Token hush-12",
    "Bearer hushhush",
    f"hush/{RANDOM[:19]}/K7MDENG+9x",
    "X-Api-Key: hush-14",
    "Cookie: a=1; session=hush-15",
    '{"client_secret": "hush 16"}',
    "A=1 OPENAI_KEY='hush-key-17' make",
    "hf auth login --token hush-key-18",
    "wandb login --relogin hush-19",
    "docker login -u me -p hush-20",
    "curl -u me:hush-21 data.invalid",
    "hf_hushhushhushhushhushhush",
    "sk-proj-hush-hush-hush-hush",
    "-----BEGIN PRIVATE KEY-----\nhush\n-----END PRIVATE KEY-----",
    RANDOM,
]
BY_NAME = {
    "password": NUMBER,
    "apiKey": "hush",
    "openai_key": "hush-key-A1",
    "auth": ["me", "hush-22"],
    "headers": {"X-Custom": "hush-23"},
    "credentials": {"anything": "hush-24"},
    "sources": [{"name": "a", "hub_token": "hush"}],
}
SETTINGS = {
    "blank_token": "_",
    "unknown_token": "UNKNOWN",
    "image_token": "<|image_pad|>",
    "eos_token": 50256,
    "stop_token": "END_OF_TEXT",
    "header": "infer",
    "url": "https://data.invalid/a?download=true&version=2",
    "max_tokens": 4096,
    "text_key": "sentence1",
    "label_key": "target_column",
    "when": {"pass": 3},
    "model": "meta-llama/Meta-Llama-3.1-8B-Instruct",
    "kind": "Qwen2VLForConditionalGeneration",
    "revision": "0e9e39f249a16976918f6564b8830bc894c89659",
    "path": ["/cache/snapshots/0e9e39f249a16976918f6564b8830bc894c89659", "https://data.invalid:8080/a@b"],
    "prompt": "Basic arithmetic. The key: add them. Write to me@example.org at 10:30.",
    "line": "export HF_TOKEN=$(cat ~/.token) TOKENIZERS_PARALLELISM=false",
}


class Guarded(Toy):
    """Its loss and its export depend on `blank_token` and `scale`."""

    def __init__(self, blank_token="", scale="1", fails_in=0, **others):
        super().__init__()
        self.factor, self.fails_in, self.others = (1 + len(blank_token)) * len(str(scale)), fails_in, others

    def losses(self, model, batch):
        print(self.others)
        if model.training and self.passes + 1 == self.fails_in:
            raise OSError(f"Cannot log in with {self.others}")
        return {name: each * self.factor for name, each in super().losses(model, batch).items()}

    def export(self, weights, folder):
        save_file({name: each * self.factor for name, each in weights.items()}, folder / "model.safetensors")


TASK = ["--config-dir", ROOT / "tests" / "conf", "task=bare", f"task._target_={__name__}.Guarded"]


def leaks(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    marks = (b"hush", RANDOM.encode(), str(NUMBER).encode())
    return [
        path
        for path in files
        if path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH) or "wandb" in path.parts
        if any(mark in path.read_bytes() for mark in marks)
    ]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def secrets(tmp_path, monkeypatch):
    """Words that bring every kind into a run."""
    variables = {"PLAIN": "hush hush", "PIN": str(NUMBER), "MY_API_KEY": "hush-expanded"}
    for name, value in (
        variables | {"SLURM_JWT": "hush-jwt", "HTTPS_PROXY": "http://me:hush@127.0.0.1:9"}
    ).items():
        monkeypatch.setenv(name, value)
    from_the_environment = {
        "first": "${oc.env:PLAIN}",
        "chained": "a ${task.first}",
        "listed": ["${oc.env:PLAIN,hush-default}"],
        "decoded": "${oc.decode:${oc.env:PIN}}",
        "copied": "${launch.env.ANYTHING}",
    }
    task = BY_NAME | from_the_environment | {f"form{number}": each for number, each in enumerate(BY_FORM)}
    config = {"task": task, "hydra": {"output_subdir": str(tmp_path / "run" / "hydra")}}
    (overlay := tmp_path / "conf" / "experiment" / "secret.yaml").parent.mkdir(parents=True)
    overlay.write_text("# @package _global_\n" + yaml.safe_dump(config))
    return [
        *(
            *TASK,
            "--config-dir",
            tmp_path / "conf",
            "experiment=secret",
            "trainer.steps=2",
            "wandb.mode=offline",
        ),
        *("launch.env.ANYTHING=hushed", "launch.env.OPENAI_KEY=hush-key-B2", "+task.login=hush-expanded"),
        *("+task.url=https://me:hush-25@data.invalid", "wandb.notes=from https://me:hush-26@data.invalid"),
    ]


@pytest.mark.parametrize("text", BY_FORM)
def test_a_credential_is_known_by_its_form(text):
    shown = [redact({"task": {"x": text}}), scrub(f"Failed: {text}"), Command((), (f"task.x='{text}'",))]
    assert not [each for each in map(str, shown) if "hush" in each or RANDOM in each]


def test_settings_are_not_taken_for_secrets():
    assert redact({"task": SETTINGS}) == {"task": SETTINGS}


def test_a_warning_takes_no_secret_into_the_summary(tmp_path):
    (tmp_path / "logs").mkdir()
    Events(tmp_path).warn(f"Skipped {BY_FORM[0]}")
    assert Events(tmp_path).warnings() == ["Skipped https://<hidden>@data.invalid/a.txt"]


def test_a_command_for_others_has_no_variable_and_no_line_of_the_set_up():
    words = (
        "launch.env.A=hush",
        "launch.env={B: hush}",
        "launch.setup=['echo hush']",
        f"+task.password={NUMBER}",
    )
    assert "A=hush" in str(Command((), words))
    assert not any(mark in str(Command((), words).for_others()) for mark in ("hush", str(NUMBER)))


def test_no_secret_of_a_failed_run_is_where_others_can_read(tmp_path, cache, secrets):
    remote = "https://hush-27:x-oauth-basic@git.invalid/a.git"
    for words in (["init"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True)
    outcome = run(
        *secrets, "+task.fails_in=20", "trainer.steps=30", f"output_dir={tmp_path}/run", cwd=tmp_path
    )
    assert "Cannot log in" in summary(tmp_path / "run")["error"]
    assert "hush-" not in str(outcome.printed_command())
    assert list((tmp_path / "run").glob("wandb/offline-*/*.wandb"))
    assert not leaks(tmp_path / "run", cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["autotune=grid", "batch.size=2", "autotune.then_train=true"],
        pytest.param(["-m", "launch.env.SWEPT=hushed-a,hushed-b"], marks=pytest.mark.full),
        pytest.param(["batch.mbs=auto", "batch.size=2"], marks=pytest.mark.full),
    ],
    ids=["sweep", "multirun", "auto"],
)
def test_nor_is_one_of_a_sweep_or_a_multirun(tmp_path, cache, secrets, words):
    for _ in range(2):
        outcome = here(*secrets, *words, "launch=debug", f"output_dir={tmp_path}/run").ok()
    assert "already finished" in outcome.output
    assert not leaks(tmp_path / "run", cache)


def test_nor_is_one_of_a_task_object(tmp_path, cache):
    task = Guarded(password="hush")
    task.client = {"anything": "hush"}
    hydraspeed.fit(["launch=debug", "trainer.steps=1", f"output_dir={tmp_path}"], task)
    assert b"hush" in (tmp_path / "task.pickle").read_bytes()
    assert not leaks(tmp_path)


def test_eval_and_export_use_the_trained_values_or_ask_for_them(tmp_path, cache, monkeypatch):
    folder = tmp_path / "run"
    words = [*TASK, "+task.blank_token=_", "+task.scale=${oc.env:SCALE}", "launch.env.MINE=1", "launch=debug"]
    monkeypatch.setenv("SCALE", "abc")
    here(*words, "launch.env.NCCL_DEBUG=WARN", "trainer.steps=1", f"output_dir={folder}").ok()
    trained = weights(folder)

    def assert_as_trained():
        here("eval", folder, "launch=debug").ok()
        assert json.loads((folder / "eval/val.json").read_text())["val/loss"] == summary(folder)["val_loss"]
        assert weights(folder)["length.bias"] == trained["length.bias"]

    monkeypatch.setenv("SCALE", "other")
    assert_as_trained()
    shutil.rmtree(cache)
    assert "variable MINE" in here("eval", folder).output
    monkeypatch.setenv("MINE", "1")
    for outcome in (here("eval", folder), here("export", folder, tmp_path / "out")):
        assert outcome.status == 2 and "task.scale" in outcome.output
    monkeypatch.setenv("HYDRASPEED_TASK_SCALE", "abc")
    assert_as_trained()
    monkeypatch.delenv("HYDRASPEED_TASK_SCALE")
    monkeypatch.setenv("SCALE", "abc")
    assert_as_trained()


def test_a_run_resumes_with_a_new_credential_but_with_no_other_change(tmp_path, cache, monkeypatch):
    def train(steps, password="hush-a", query="v=2021", scale="abc"):
        monkeypatch.setenv("SCALE", scale)
        monkeypatch.setenv("DB_PASSWORD", password)
        words = [f"+task.url=https://me:{password}@data.invalid?{query}", "+task.login=${oc.env:DB_PASSWORD}"]
        words += ["+task.scale=${oc.env:SCALE}", "launch=debug", f"output_dir={tmp_path}/run"]
        return here(*TASK, *words, f"trainer.steps={steps}")

    train(1).ok()
    assert "task.scale was" in train(2, scale="abcd").output
    assert "task.url was" in (output := train(2, query="v=2022").output) and "hush" not in output
    assert "Resuming" in train(2, password="hush-b").ok().output

    # As earlier releases stored them.
    record = json.loads((path := tmp_path / "run" / "run.json").read_text())
    record["identity"] |= {"task.url": "https://me:hush-a@data.invalid?v=2021", "task.scale": "abc"}
    path.write_text(json.dumps(record))
    assert "Resuming" in train(3).ok().output
    assert not leaks(tmp_path / "run")


@pytest.mark.full
def test_a_base_model_from_the_environment_is_hidden_and_still_protected(tmp_path, cache, monkeypatch):
    save_model(base := tmp_path / "hush-base")
    write_chats(chats := tmp_path / "hush-chats.jsonl")
    monkeypatch.setenv("BASE", str(base))
    monkeypatch.setenv("CHATS", str(chats))
    words = ["task=hf_lm", "task.model=${oc.env:BASE}", "task.path=${oc.env:CHATS}", "task.lora.rank=2"]
    words += [
        "task.context=64",
        "batch.size=2",
        "launch=debug",
        "wandb.mode=offline",
        f"output_dir={tmp_path}/run",
    ]
    for steps in (1, 2):
        here(*words, f"trainer.steps={steps}").ok()
    monkeypatch.delenv("BASE")
    assert here("export", tmp_path / "run", base, "--force", "--merge").status == 2
    here("export", tmp_path / "run", tmp_path / "out", "--merge").ok()
    assert not leaks(tmp_path / "run", tmp_path / "out", cache)


def test_a_sweep_over_secrets_is_refused(tmp_path):
    outcome = here(*TASK, "autotune=grid", "+task.password=hush-a,hush-b", f"output_dir={tmp_path}")
    assert outcome.status == 2 and "hush" not in outcome.output
