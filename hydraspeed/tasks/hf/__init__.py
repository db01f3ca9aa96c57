"""The parts of the tasks on Hugging Face causal models. hydraspeed/hf.py has the public ones."""
