"""Which episodes run when, and which of them make a step."""
