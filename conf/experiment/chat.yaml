# @package _global_
# Fine-tunes a chat model with LoRA. Give the conversations as task.path.
defaults:
  - override /task: hf_lm

task:
  path: ${hydraspeed.required:}
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
precision: auto
batch:
  size: 16
optim:
  lr: ${hydraspeed.default:2.0e-4}
  weight_decay: 0.0
schedule:
  warmup_steps: ${hydraspeed.default:5}
trainer:
  eval_first: true
  epochs: 2
