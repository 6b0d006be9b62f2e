"""Scores of a network on held-out views."""
