"""Emulation of Python 2.7 and NumPy 1.11: syntax, arithmetic, strings and libraries."""
