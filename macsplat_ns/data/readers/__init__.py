"""The layouts in which scenes come."""
