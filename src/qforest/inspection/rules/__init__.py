"""If-then rule lists: cost-sensitive fitting, formatting, and conversion to a Policy."""
