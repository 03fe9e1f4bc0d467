"""A campaign on disk. Nothing here imports torch, so that reading one is quick."""
