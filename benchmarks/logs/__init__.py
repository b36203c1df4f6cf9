"""Offline RL benchmarks: `qforest.fit` on logs from simulators, which give the true score of a policy."""
