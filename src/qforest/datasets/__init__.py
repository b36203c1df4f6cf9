"""Offline datasets: logged decisions, read from a table or from Minari, or recorded from an environment."""
