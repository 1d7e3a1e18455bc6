"""Run a Theano or PyTensor script, and observe the functions that it compiles and calls."""
