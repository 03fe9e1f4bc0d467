"""The measurements behind docs/benchmarks.md. `python -m benchmarks` lists them.

Each module is one benchmark, with a function `main(arguments)`. `support` has the code they share.
"""
