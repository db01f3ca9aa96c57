# Tunes a Hugging Face causal model on rewards for its own answers. The other keys are in hf_lm.yaml.
defaults:
  - hf_lm

_target_: hydraspeed.tasks.grpo.GRPO
path: ${hydraspeed.required:}  # a file, a folder or a pattern of prompts, or a mapping from names to those; null: small sums, with their answers
field: prompt  # the field that holds a record's prompt; the others go to the rewards
context: null  # most tokens of a prompt with its answer; null: 2,048 and task.max_new_tokens, or the model's limit if lower
rewards: ${hydraspeed.required:}  # dotted names of functions, such as [my_rewards.is_correct]; their values are added
generations: 8  # answers to each prompt; batch.size and batch.mbs count prompts
max_new_tokens: 512  # most tokens in an answer
temperature: 1.0  # the logits are divided by this, in sampling and in the loss
beta: 0.0  # the weight of the KL divergence from the model that the run began with
