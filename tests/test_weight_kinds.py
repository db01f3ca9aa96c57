"""Decay and Muon go by what a parameter is."""

import pytest
import torch
from torch import nn

from hydraspeed.optim import Muon, mark_matrices_in
from hydraspeed.tasks.lm import decay_matrices_only
from tests.tasks.architectures import build


class Scaled(nn.LayerNorm):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.rows = nn.Linear(4, 4), Scaled((3, 4)), nn.Embedding(3, 4)
        self.experts = nn.Parameter(torch.ones(3, 4, 4))
        self.biases = nn.ParameterList([torch.ones(3, 4)])
        for name in ("expert_bias", "head_gain", "q_norm_weight", "pos_embed"):
            setattr(self, name, nn.Parameter(torch.ones(3, 4)))


def names_of(model, parameters):
    return {name for name, each in model.named_parameters() if each in set(parameters)}


def test_in_a_model_of_the_users():
    mark_matrices_in([model := Block()], model)
    matrices = {"linear.weight", "experts"}
    assert names_of(model, [each for each in model.parameters() if each.use_muon]) == matrices
    assert names_of(model, decay_matrices_only(model)[0]["params"]) == {*matrices, "rows.weight", "pos_embed"}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("gpt_oss", {"gate_up_proj_bias", "down_proj_bias"}), ("mamba", {"A_log"}), ("gpt2", set())],
)
def test_vectors_in_one_tensor_decay_only_in_a_stored_run(kind, expected):
    model = build(kind)
    now, then = (names_of(model, decay_matrices_only(model, flag)[0]["params"]) for flag in (False, True))
    assert now <= then and {name.rpartition(".")[2] for name in then - now} == expected


def test_a_resumed_parameter_keeps_its_method():
    bias = nn.Parameter(torch.ones(3, 4))
    bias.grad, optimizer = torch.eye(3, 4), Muon([bias])
    for bias.use_muon in (True, False):
        optimizer.step()
    assert set(optimizer.state[bias]) == {"momentum_buffer"}
