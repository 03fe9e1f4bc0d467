"""What happens to images in the world: one mutator for each, and `chain` to stack them."""
