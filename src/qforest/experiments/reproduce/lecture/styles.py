"""The colors and line styles that the lecture's figures share."""

from typing import Any

from qforest.tabular.learner import Method

BLUE, RED, GREEN, AMBER = "#1f6fb4", "#cf3a33", "#2a9150", "#dd8a12"
EXACT_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}  # for a value from planning

# (label, method, color)
SARSA = "SARSA", Method.SARSA, BLUE
Q_LEARNING = "Q-learning", Method.Q_LEARNING, RED
DOUBLE_Q_LEARNING = "Double Q-learning", Method.DOUBLE_Q_LEARNING, GREEN
