"""Every setting of a campaign: its declaration, and how its value is parsed."""
