"""Matplotlib figures of result tables."""
