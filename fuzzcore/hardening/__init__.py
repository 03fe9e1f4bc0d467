"""Training a more robust model on a campaign's findings. Start with the module `harden`."""
