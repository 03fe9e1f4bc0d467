"""What each stored record holds, and the migrations between formats."""
