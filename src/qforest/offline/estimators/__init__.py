"""Doubly robust estimators of the gain of a policy over the behavior policy, and their intervals."""
