"""Confounders that are not features: their selection, their fixed effects, and the adjusted rewards."""
