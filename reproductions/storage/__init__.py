"""The content-addressed store of results. docs/results.md describes its files."""
