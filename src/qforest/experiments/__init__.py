"""Multi-seed comparisons of agents: parallel execution, result storage, statistical tests and reports.

A restart is one training run from its own seed. A series is all the restarts of one agent on one environment, and a
study is a list of series.
"""

STORE_FILENAME = "restarts.sqlite"
