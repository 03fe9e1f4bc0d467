"""What to do with the findings in a corpus."""
