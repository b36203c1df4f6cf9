"""The experiments of the lecture and of the paper, by name."""
