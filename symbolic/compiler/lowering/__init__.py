"""Lowering of a graph, for given input shapes and strides, to a schedule of kernel calls."""
