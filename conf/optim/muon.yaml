# Muon for the matrices inside the model's repeated blocks, and AdamW for the rest.
_target_: hydraspeed.optim.Muon
lr: ${hydraspeed.default:3.0e-3}  # the peak learning rate, for both; unless given, 2e-5 for pretrained weights and 2e-4 with LoRA
weight_decay: 0.1  # pull towards zero
momentum: 0.95  # Muon's
betas: [0.9, 0.95]  # AdamW's
eps: 1.0e-8  # AdamW's
match_adamw: true  # scale Muon's update to the size of AdamW's; false: the first paper's scale, which needs a higher rate
