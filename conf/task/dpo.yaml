# Tunes a Hugging Face causal model on records of prompt, chosen and rejected. The other keys are in hf_lm.yaml.
defaults:
  - hf_lm

_target_: hydraspeed.tasks.dpo.DPO
path: ${hydraspeed.required:}  # a file, a folder or a pattern of pairs, or a mapping from names to those
beta: 0.1  # how closely the model is held to the one that the run began with
loss: sigmoid  # or ipo or hinge
