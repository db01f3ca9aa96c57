# torch's Adagrad. Its other arguments are keys too, as in optim.lr_decay=0.01
_target_: torch.optim.Adagrad
lr: ${hydraspeed.default:0.03}  # the peak learning rate; unless given, 2e-5 for pretrained weights and 2e-4 with LoRA
eps: 1.0e-10  # added to the denominator
weight_decay: 0.0  # pull towards zero
