"""The supplement to Min and Elliott, "Q-learning with online random forests": its experiments, figures and claims."""
