"""A compatibility layer that runs code for Theano 0.7, NumPy 1.11 and Python 2 on PyTensor."""
