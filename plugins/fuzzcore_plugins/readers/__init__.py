"""The built-in readers of SEEDS: array files, folders of images, and CSV tables."""
