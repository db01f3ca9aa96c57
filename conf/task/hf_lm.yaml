# Fine-tunes a Hugging Face causal model. Needs the extra `hf`.
_target_: hydraspeed.tasks.hf_lm.FineTuning
model: distilbert/distilgpt2  # a name on the Hugging Face Hub, or a folder with a model and its tokenizer
path: null  # a text or JSON Lines file; null: the documentation that Python itself ships
field: text  # JSON Lines only: the field that holds each record's text
context: null  # most tokens in one sample, longer texts are split; null: 128, or the model's limit if lower
val_fraction: 0.1  # the share of the samples, at the end of the file, that is kept for validation
