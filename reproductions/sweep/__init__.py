"""Sweeps: train several methods and seeds on one problem, and store the results in a directory."""

from reproductions.problems.problem import Problem
from reproductions.sweep.driver import compare

__all__ = ["Problem", "compare"]
