"""From a user's photos to a splat."""
