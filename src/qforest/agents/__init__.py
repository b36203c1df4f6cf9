"""The agents. Each selects actions, learns from transitions and returns a frozen greedy policy."""
