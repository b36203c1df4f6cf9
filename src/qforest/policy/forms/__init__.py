"""The forms of a policy: each turns the outputs of one frozen forest into an action in its own way."""
