"""Reading seeds from CSV files, in the forms in which people save them.

`layout` finds the table in a file, `table` parses its cells, and `reader` decides which columns are
inputs and which are labels. `beside` reads a table that only describes seeds from elsewhere.
"""
