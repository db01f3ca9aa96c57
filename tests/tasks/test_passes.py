"""Joined samples and a chunked head give what transformers' plain pass does, or are not used."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.tasks.hf import head
from hydraspeed.tasks.hf.passes import Shortcuts
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.notices import Notices
from tests.tasks.tiny_models import chatml_loss, save_model, write_chats

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
# Its queries grow with their place in the row.
LLAMA4 = {"floor_scale": 40, "no_rope_layers": [0, 0], "head_dim": 8, "intermediate_size_mlp": 8}
# With whether samples are joined, and whether the head is slim.
ARCHITECTURES = {
    "llama": ({"tie_word_embeddings": True}, True, True),
    "gpt2": (NO_DROPOUT, True, True),
    "mistral": ({"sliding_window": 9}, True, True),
    "phi": ({}, True, True),
    "mixtral": ({"num_local_experts": 2, "output_router_logits": True}, True, True),
    # Its positions are scaled in another way once a sample is longer than this.
    "phi3": ({"original_max_position_embeddings": 40, "rope_parameters": LONG_ROPE}, True, True),
    # A cap that random weights never come near, and a scale.
    "gemma3_text": ({"final_logit_softcapping": 3000.0, "head_dim": 8, "sliding_window": 9}, True, False),
    "granite": ({"logits_scaling": 2.0}, True, False),
    # Convolutions, a recurrence, and attention of its own.
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False, True),
    "mamba": ({"state_size": 2}, False, True),
    "llama4_text": (LLAMA4, False, False),
    "bloom": ({}, False, True),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_loss_and_the_gradient_are_those_of_one_conversation_at_a_time(tmp_path, kind):
    settings, *shortcuts = ARCHITECTURES[kind]
    folder = save_model(tmp_path / "model", kind, **settings)
    task = FineTuning(str(folder), str(write_chats(tmp_path / "a.jsonl")), val_fraction=0)
    model, samples = task.build_model(), list(task.build_dataset("train"))
    batches = [task.collate(each) for each in (samples[:3], samples[3:4], samples[4:])]
    assert batches[0].shared[1] > 0
    loss = sum(task.losses(model, each)["lm"] for each in batches) / sum(
        task.counts(each)["lm"] for each in batches
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = chatml_loss(plain)
    torch.testing.assert_close(loss, expected)
    gradients = (
        torch.autograd.grad(each, list(its.parameters()), allow_unused=True)
        for each, its in ((loss, model), (expected, plain))
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert task._passes._shortcuts == Shortcuts(*shortcuts)


def test_a_model_saved_to_return_tuples_has_the_same_loss(tmp_path):
    folder = save_model(tmp_path / "model", return_dict=False)
    task = FineTuning(str(folder), str(write_chats(tmp_path / "a.jsonl")), val_fraction=0)
    model, batch = task.build_model(), task.collate(list(task.build_dataset("train")))
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, return_dict=True)
    torch.testing.assert_close(task.losses(model, batch)["lm"] / sum(batch.target_counts), chatml_loss(plain))
    assert task.sample(model)


@pytest.mark.parametrize("kind", ["mixtral", "llama"])
def test_the_header_says_that_a_router_gets_no_loss(tmp_path, kind):
    folder = save_model(tmp_path / "model", kind, **ARCHITECTURES[kind][0])
    with (notices := Notices()).listening():
        FineTuning(str(folder), str(write_chats(tmp_path / "a.jsonl"))).build_model()
    assert ("Experts" in notices.facts) == (kind == "mixtral")


@given(st.integers(0, 700), st.booleans(), st.booleans())
def test_the_chunked_head_is_torchs_cross_entropy(count, bias, frozen):
    torch.manual_seed(count)
    layer, hidden = (
        torch.nn.Linear(3, 5, bias).double(),
        torch.randn(count, 3, dtype=torch.float64, requires_grad=True),
    )
    layer.weight.requires_grad_(not frozen)
    targets, leaves = (
        torch.randint(5, (count,)),
        [hidden, *(each for each in layer.parameters() if each.requires_grad)],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(head._CHUNK_LOGITS, "cpu", 1)
        found = head.cross_entropy_sum(hidden, layer, targets, "cpu")
    expected = torch.nn.functional.cross_entropy(layer(hidden), targets, reduction="sum")
    torch.testing.assert_close(found, expected)
    for factor in (0.5, 3.0):  # Twice, as over a retained graph.
        torch.testing.assert_close(
            *(torch.autograd.grad(factor * each, leaves, retain_graph=True) for each in (found, expected))
        )


@given(st.integers(1, 700), st.booleans(), st.booleans(), st.sampled_from([1.0, 0.7]))
def test_the_chunked_log_probabilities_are_torchs(count, bias, frozen, temperature):
    torch.manual_seed(count)
    layer = torch.nn.Linear(3, 5, bias).double().requires_grad_(not frozen)
    hidden, targets = torch.randn(count, 3).double().requires_grad_(), torch.randint(5, (count,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(head._CHUNK_LOGITS, "cpu", 1)
        found = head.log_probs(hidden, layer, targets, "cpu", temperature=temperature)
    expected = (layer(hidden) / temperature).log_softmax(1)[range(count), targets]
    torch.testing.assert_close(found, expected)
    leaves = [hidden, *(each for each in layer.parameters() if each.requires_grad)]
    for factors in (torch.randn(count).double().relu(), torch.randn(count).double()):
        torch.testing.assert_close(
            *(torch.autograd.grad(each, leaves, factors, retain_graph=True) for each in (found, expected))
        )


def test_a_padded_sample_keeps_its_own_scale_of_positions_too(tmp_path):
    folder = save_model(tmp_path / "model", "phi3", **ARCHITECTURES["phi3"][0])
    task = FineTuning(str(folder), str(write_chats(tmp_path / "a.jsonl")), val_fraction=0)
    model, batch = task.build_model(), task.collate(list(task.build_dataset("train")))
    model.config._attn_implementation = "eager"
    torch.testing.assert_close(task.losses(model, batch)["lm"] / sum(batch.target_counts), chatml_loss(model))
    assert not task._passes._shortcuts.joins
