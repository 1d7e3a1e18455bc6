"""The implementation of `descent suite`: its runs, its stored tables and its report."""
