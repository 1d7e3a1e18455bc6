"""Ops and graph builders that PyTensor lacks: convolution, roll and random streams."""
