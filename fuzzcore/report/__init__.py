"""Output for people: the live view, printed results and the HTML report."""
