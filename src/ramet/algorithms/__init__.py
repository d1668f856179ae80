"""Algorithms turn a group of episodes into samples; they only annotate tokens."""
