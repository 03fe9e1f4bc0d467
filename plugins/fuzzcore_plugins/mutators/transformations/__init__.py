"""Real-world changes of an image. Each is a mutator, and `chain` applies several in a row."""
