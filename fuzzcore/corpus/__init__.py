"""A campaign on disk. Nothing here imports torch, so that reading a corpus is quick."""
