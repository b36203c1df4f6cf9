"""Six simulators of operations problems, each with its field's standard rule as a tuned reference policy."""
