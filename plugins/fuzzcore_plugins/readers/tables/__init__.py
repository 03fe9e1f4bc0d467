"""Seeds from CSV files, as people save them."""
