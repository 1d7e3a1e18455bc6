"""Errors, console output and file access, which every other package uses."""
