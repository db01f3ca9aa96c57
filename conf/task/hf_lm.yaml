# Fine-tunes a Hugging Face causal model. Needs the extra `hf`.
_target_: hydraspeed.tasks.hf_lm.FineTuning
model: distilbert/distilgpt2  # a name on the Hugging Face Hub, or a folder with a model and its tokenizer
revision: null  # the Hub model's branch, tag or commit; null: main. The run stores the commit, and stays on it
path: null  # a file, a folder or a pattern of texts or conversations, or a mapping from names to those; null: Python's own documentation
val_path: null  # the same for validation; null: the end of task.path
val_fraction: 0.1  # without val_path: the share of the samples, at the end, that is kept for validation
field: text  # the field that holds a record's text, where it has one
ignore_fields: null  # fields of records or messages to do without, such as [explanation]
context: null  # most tokens in one sample; null: 128 for texts and 2,048 for conversations, or the model's limit if lower
chat_template: null  # a Jinja file; null: the model's own
pack: false  # train on rows of task.context tokens, each filled with several samples that do not see each other
from_scratch: false  # take only the architecture and the tokenizer of task.model, with new weights
router_loss: null  # the weight of a mixture of experts' balancing loss; null: the model's router_aux_loss_coef if the routers are trained, else 0
quantize: null  # nf4: keep the frozen base's linear layers in 4 bits (QLoRA); needs task.lora.rank
lora:
  rank: null  # train adapters of this rank, and freeze the rest; null: train every weight
  alpha: null  # the adapters are scaled by alpha / rank; null: twice the rank
  targets: null  # the layers that get one, such as [q_proj,v_proj]; null: the linear layers and experts that work on text, but the head
