"""What hf_lm does differently for `plan`."""

from unittest import mock

import pytest
import torch
import transformers

from hydraspeed.plan.fakes import Fakes
from hydraspeed.tasks.hf import ragged
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.notices import Notices
from hydraspeed.tasks.protocol import Task
from tests.tasks.tiny_models import SHAPE


class Own(FineTuning):
    def build_model(self):
        return super().build_model()


@pytest.mark.parametrize("target", ["hydraspeed.tasks.hf_lm.FineTuning", f"{__name__}.Own"])
@pytest.mark.parametrize(("device", "chunks"), [("cpu", 4), ("cuda", 1)])
def test_a_config_alone_takes_the_planned_devices_way(tmp_path, target, device, chunks):
    transformers.LlamaConfig(**SHAPE | {"vocab_size": 1 << 16}).save_pretrained(tmp_path)
    task, notes = Task({"_target_": target, "model": str(tmp_path), "lora": {"rank": 2}}), []
    task.plan_for(device)
    with Notices(note=notes.append).listening():
        samples = task.training_sets()[""]
        assert not task.held_out_sets("val")
        batch = task.collate([samples[index] for index in range(4)])
        with Fakes(on_gpu=False).running() as fakes:
            model = fakes.build(task.build_model)
            task.losses(model, batch)  # The first pass looks for shortcuts.
            with (
                mock.patch.object(torch, "mm", wraps=torch.mm) as head,
                mock.patch.object(ragged, "_forward", wraps=ragged._forward) as attention,
            ):
                task.losses(model, batch)
    [note] = notes
    assert "every sample is taken to have 256 tokens" in note
    assert (head.call_count, attention.call_count) == (chunks, SHAPE["num_hidden_layers"])
