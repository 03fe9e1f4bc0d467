"""From settings to a running engine: start, resume and stop."""
