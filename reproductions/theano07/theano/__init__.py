"""Emulation of Theano 0.7: its names, and its semantics wherever PyTensor's differ."""
