"""A Hugging Face Llama with peft's adapters, in loops such as people write."""

import torch
from torch.nn.functional import logsigmoid

from tests.engine.cases import NO_MASTER, case


def llama():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    base = LlamaForCausalLM(
        LlamaConfig(vocab_size=23, tie_word_embeddings=True, initializer_range=0.2, **sizes)
    )
    lora = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **lora))
    model.add_adapter("second", LoraConfig(**lora))
    return model


def log_probabilities(model, values):
    tokens = (values[:, :8].abs() * 1000).long() % 23
    logits = model(input_ids=tokens, use_cache=False).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))


def start(loop, model):
    return loop.start(model, torch.optim.SGD(model.parameters(), 0.05), gas=2)


@case(nets=[llama])
def test_dpo_with_the_adapter_off_for_the_reference(loop, model):
    def loss():
        with torch.no_grad(), model.disable_adapter():
            reference = log_probabilities(model, loop.x) - log_probabilities(model, loop.y)
        margin = log_probabilities(model, loop.x) - log_probabilities(model, loop.y)
        return -logsigmoid(0.5 * (margin - reference)).mean()

    return start(loop, model).train(2, loss)


@case(nets=[llama], with_half=NO_MASTER | {"tolerance": 1e-2})
def test_adapters_that_take_turns_under_checkpointing(loop, model):
    start(loop, model.train())
    for adapter, reentrant in (("default", True), ("second", False), ("default", False)):
        model.set_adapter(adapter)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loop.train(1, lambda: -log_probabilities(model, loop.x).mean())
    return loop.weights()


@case(nets=[llama], with_half={"tolerance": 1e-2})
def test_generating_and_merging_between_steps(loop, model):
    start(loop, model).train(1, lambda: -log_probabilities(model, loop.x).mean())
    with torch.inference_mode():
        text = model.generate(
            input_ids=torch.tensor([[3, 4]]), max_new_tokens=3, min_new_tokens=3, do_sample=False
        )
    model.merge_adapter()
    merged = {f"merged {name}": value for name, value in loop.weights().items()}
    model.unmerge_adapter()
    return loop.train(1, lambda: -log_probabilities(model, loop.y).mean()) | merged | {"text": text}
