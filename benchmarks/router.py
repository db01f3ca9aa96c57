"""What the balancing loss of a mixture of experts costs: steps of `hf_lm` with it, against steps without."""

import sys
import tempfile
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch
import transformers

from benchmarks import harness
from benchmarks.plan import save_byte_tokenizer
from benchmarks.steps import Steps

MBS, ROUNDS = 4, 21


def save_mixtral(folder: str) -> None:
    """27 million parameters: 4 layers of 8 experts, of which each token takes 2."""
    tokens = save_byte_tokenizer(Path(folder))
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.MixtralConfig(vocab_size=tokens, num_key_value_heads=4, **shape)
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)


def measure(folder: str) -> None:
    harness.say("A step's time with the routers' balancing loss, against one without, on two ranks")
    for gas in (1, 2, 8):
        overrides = ["task=hf_lm", f"task.model={folder}", f"batch.mbs={MBS}", f"batch.gas={gas}"]
        steps = [Steps(*overrides, f"task.router_loss={weight}").step for weight in (0.01, 0)]
        harness.report(f"gas {gas}", harness.in_turns(*steps, ROUNDS), at_most=1.4 if gas > 1 else 1.03)


if __name__ == "__main__":
    if harness.is_rank():
        measure(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            save_mixtral(scratch)
            harness.launch("benchmarks.router", scratch)
