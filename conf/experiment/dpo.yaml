# @package _global_
# Tunes a chat model on preferences, with LoRA. Give the pairs as task.path.
defaults:
  - override /task: dpo

task:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
precision: auto
batch:
  size: 16
optim:
  weight_decay: 0.0
schedule:
  warmup_steps: ${hydraspeed.default:5}
trainer:
  eval_first: true
  epochs: 2
