"""Nuisance models: the cross-fitted outcome and propensity models from which the estimators compute a gain."""
