"""Weight files and checkpoints: finding them, reading them safely, and loading them strictly."""
