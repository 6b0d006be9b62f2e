"""The backbone of mac-splat-lite: classical stereo, and a small network that mends it."""
