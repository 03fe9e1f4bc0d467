"""The command line. Each command parses its arguments, calls the library and prints the result.

A command imports the library only when it runs, so that --help needs neither torch nor NumPy.
Its docstring is its help text.
"""
