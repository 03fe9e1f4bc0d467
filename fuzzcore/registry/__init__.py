"""Finding plugins, and turning the names and options that a user writes into components.

`hooks.py` says what a plugin may implement. `discovery.py` loads the plugins into a `Registry`.
`options.py` parses a spec, such as `rotate:low=-5,high=5`, against the factory that it names.
"""
