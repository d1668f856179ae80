"""Commands and their root configs."""
