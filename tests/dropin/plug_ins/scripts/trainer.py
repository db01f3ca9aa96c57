import peft
import torch
import transformers
from outcome import options, record

switches = dict.fromkeys(("lora", "resize", "fresh", "every_rank_saves", "scores_first"), False)
given = options(**switches, kind="lm", resume=None, own=None, arguments={})
arguments = transformers.Seq2SeqTrainingArguments(
    **{
        "output_dir": "out",
        "deepspeed": given.config,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.7,
        "warmup_steps": 1,
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
        "predict_with_generate": given.kind == "seq2seq",
        "generation_max_length": 6,
    }
    | given.arguments
)
transformers.set_seed(0)
if given.kind == "classifier":
    model = transformers.AutoModelForSequenceClassification.from_pretrained(given.model, dtype=torch.float32)
elif given.kind == "regression":
    model = transformers.AutoModelForSequenceClassification.from_pretrained(given.model, num_labels=1)
elif given.kind == "seq2seq":
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(given.model)
elif given.fresh:
    config = transformers.AutoConfig.from_pretrained(given.model)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
if given.resize:
    model.resize_token_embeddings(model.config.vocab_size + 5)
if given.lora:
    saved = ["embed_tokens"] if given.resize else None
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=saved))


def samples(count, seed):
    generator, made = torch.Generator().manual_seed(seed), []
    for number in range(count):
        tokens = torch.randint(2, model.config.vocab_size, (12,), generator=generator)
        labels = tokens.clone()
        if given.kind == "lm":
            labels[: number % 9] = -100
        labels = {"classifier": number % 2, "regression": 300.25 + number}.get(given.kind, labels)
        made.append({"input_ids": tokens, "labels": labels})
    return made


optimizers = None, None
if given.own:
    optimizer = getattr(torch.optim, given.own)(
        [each for each in model.parameters() if each.requires_grad], 0.05
    )
    optimizers = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)
trainer = (transformers.Seq2SeqTrainer if given.kind == "seq2seq" else transformers.Trainer)(
    model, arguments, train_dataset=samples(24, 0), eval_dataset=samples(8, 1), optimizers=optimizers
)
if given.scores_first:
    trainer.evaluate()
trainer.train(resume_from_checkpoint=given.resume)
trainer.save_model("final")
if given.every_rank_saves:
    state = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    model.save_pretrained("again", state_dict=state, is_main_process=trainer.is_world_process_zero())
    model.save_pretrained("direct")
predicted = trainer.predict(trainer.eval_dataset)
record(
    trainer.accelerator,
    trainer.model_wrapped,
    loss=predicted.metrics["test_loss"],
    generated=predicted.predictions.tolist() if given.kind == "seq2seq" else None,
    targets=predicted.label_ids.tolist() if given.kind == "regression" else None,
    norms=[line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line],
    best=trainer.state.best_global_step,
)
