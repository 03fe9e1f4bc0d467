"""The input space, the ball around a seed, and the seeds."""
