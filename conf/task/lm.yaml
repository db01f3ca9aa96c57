# A GPT that predicts the next character.
_target_: hydraspeed.tasks.lm.LanguageModel
path: null  # a text file; null: the documentation that Python itself ships
context: 64  # tokens in one sample
layers: 4  # transformer blocks
heads: 4  # attention heads in each block
width: 128  # size of the hidden vectors
dropout: 0.0  # share of activations dropped in training
bias: false  # biases in the linear and norm layers
val_fraction: 0.1  # the end of the text that is kept for validation
