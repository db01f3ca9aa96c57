import datasets
import peft
import torch
import transformers
import trl
from outcome import options, record

given = options(kind="SFT", lora=False, arguments={})
sentence = "the quick brown fox jumps over the lazy dog"
words = [word * (1 + number % 3) for number, word in enumerate(2 * sentence.split())][:17]
columns = {"prompt": [f"{word}? " for word in words[1:]]}
columns |= {
    "SFT": {"completion": words[:-1]},
    "DPO": {"chosen": words[:-1], "rejected": [word[::-1] + "!" for word in words[1:]]},
    "GRPO": {},
}[given.kind]
arguments = getattr(trl, f"{given.kind}Config")(
    **{
        "output_dir": "out",
        "deepspeed": given.config,
        "max_steps": 3,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "per_device_train_batch_size": 2,
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "model_init_kwargs": {"dtype": torch.float32},
    }
    | ({"num_generations": 2, "max_completion_length": 6, "beta": 0.1} if given.kind == "GRPO" else {})
    | given.arguments
)


def reward(completion_ids, **_):
    return [float(sum(each) % 7) for each in completion_ids]


transformers.set_seed(0)
# On several ranks, TRL finds the scores that it has precomputed only beside a file.
with arguments.main_process_first():
    if not arguments.process_index:
        datasets.Dataset.from_dict(columns).save_to_disk("data")
data = datasets.load_from_disk("data")
trainer = getattr(trl, f"{given.kind}Trainer")(
    given.model,
    args=arguments,
    train_dataset=data,
    eval_dataset=data,
    peft_config=peft.LoraConfig(target_modules="all-linear") if given.lora else None,
    **({"reward_funcs": reward} if given.kind == "GRPO" else {}),
)
trainer.train()
trainer.save_model("final")
record(trainer.accelerator, trainer.model_wrapped, loss=trainer.evaluate()["eval_loss"])
