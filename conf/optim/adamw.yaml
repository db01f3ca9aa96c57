# torch's AdamW. Its other arguments are keys too, as in optim.amsgrad=true
_target_: torch.optim.AdamW
lr: ${hydraspeed.default:3.0e-3}  # the peak learning rate; unless given, 2e-5 for pretrained weights and 2e-4 with LoRA
betas: [0.9, 0.99]  # decay of the two moving averages
eps: 1.0e-8  # added to the denominator
weight_decay: 0.1  # pull towards zero
