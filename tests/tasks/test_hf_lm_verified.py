"""`hf_lm` together with the ways of executing a step, against plain PyTorch."""

import pytest

from tests.commands import on
from tests.covering import in_full
from tests.tasks.tiny_models import CHATS, save_model, write_chats, write_lines

LORA, PACKED = "task.lora.rank=2", "task.pack=true task.context=96"
MIXED = "task.path={chats:FOLDER/chats.jsonl,texts:FOLDER/texts.jsonl}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verified")
    save_model(folder / "model", "qwen3", head_dim=8, tie_word_embeddings=True)
    write_chats(folder / "chats.jsonl", CHATS * 4)
    write_lines(folder / "texts.jsonl", [{"text": "word " * number} for number in range(30)])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        *in_full("batch.mbs=2", f"{LORA} optim=muon zero.stage=2 comm=fp16 batch.mbs=1"),
        f"{LORA} zero.stage=3 backward=recompute",
        f"{LORA} {PACKED} precision=bf16 half_weights=true zero.stage=1 ema.decay=0.5",
        f"{MIXED} {PACKED} task.from_scratch=true optim=muon zero.stage=3 data.workers=1",
    ],
)
def test_the_step_is_plain_pytorchs(ranks, folder, words):
    task = ["task=hf_lm", f"task.model={folder}/model", f"task.path={folder}/chats.jsonl", "batch.size=7"]
    output = on(ranks(2), "verify", *task, *words.replace("FOLDER", str(folder)).split()).ok().output
    assert "Warning" not in output
