"""Analysis of result tables: pooling, selection, summaries, scores and their text formats."""
