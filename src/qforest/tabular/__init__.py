"""Finite MDPs, dynamic programming, and the tabular update rules of Sutton and Barto, chapters 4 to 6."""
