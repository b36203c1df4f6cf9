"""The training loop with its collectors and callbacks, episode statistics, persistence and policy evaluation."""
