"""The page that draws a splat in the browser. Nothing here imports torch, so that it starts at once."""
