# The ranks run on this machine.
kind: local
