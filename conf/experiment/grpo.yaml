# @package _global_
# Teaches a small chat model to answer sums, with LoRA, from a reward for the right number. It needs no data of yours.
defaults:
  - override /task: grpo

task:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  path: null
  rewards: [hydraspeed.tasks.grpo.is_correct]
  max_new_tokens: 16
  lora:
    rank: 16
precision: auto
batch:
  size: 8
optim:
  lr: 2.0e-4
  weight_decay: 0.0
schedule:
  warmup_steps: ${hydraspeed.default:3}
trainer:
  eval_first: true
  steps: 25
  log_every: 5
