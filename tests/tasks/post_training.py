"""TRL as the oracle of the post-training tasks: plain SGD in one process, on the whole data in each step."""

import json
import zlib

import datasets
import peft
import torch
import transformers

SGD = [
    "optim=sgd",
    "optim.lr=0.01",
    "backward.clip_norm=null",
    "schedule=constant",
    "schedule.warmup_steps=0",
]


def words(task, model, path, folder, *more, size=4, steps=2):
    given = [f"task={task}", f"task.model={model}", f"task.path={path}", "task.val_fraction=0", *SGD]
    return [
        *given,
        f"batch.size={size}",
        f"trainer.steps={steps}",
        *[f"output_dir={folder}"] * bool(folder),
        *more,
    ]


def trained_by_trl(
    trainer, config, model, records, folder, batch, steps=2, adapter=None, options=(), **settings
):
    arguments = config(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        optim="sgd",
        learning_rate=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=steps,
        per_device_train_batch_size=batch,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        loaded = peft.PeftModel.from_pretrained(loaded, adapter, is_trainable=True)
    arguments.model_init_kwargs = None
    made = trainer(
        loaded,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        **dict(options),
    )
    made.train()
    weights = (made.model.merge_and_unload() if adapter else made.model).state_dict()
    return weights, made.state.log_history[:steps]


def recorded(prompts, completion_ids, log, trainer_state, **_):
    """A reward of no pattern, which notes the answers in the file that the column `log` names."""
    with open(log[0], "a") as file:  # noqa: PTH123
        print(json.dumps([trainer_state.global_step + 1, prompts[0], completion_ids]), file=file)
    return scattered(completion_ids)


def scattered(completion_ids, **_):
    return [zlib.crc32(repr(each).encode()) % 3 for each in completion_ids]


def sometimes(completions, kind, **_):
    """None for some answers, and for some prompts."""
    return [
        len(str(each)) / 10 if own == "a" and len(str(each)) % 2 else None
        for each, own in zip(completions, kind, strict=True)
    ]


def answers_in(log):
    """By step and prompt."""
    lines = map(json.loads, log.read_text().splitlines())
    found = {(step, json.dumps(prompt)): answers for step, prompt, answers in lines}
    log.unlink()
    return found
