"""The online random forest of the paper, as scikit-learn estimators."""
