# The linters of .ci/run, before each commit. They run from .venv, so in the versions that CI uses.
# To turn them on: python3 tools/dev.py test, which makes .venv, and then .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      # These two check the whole project, since a change to one file can break another.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: \.pyi?$|^pyproject\.toml$
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: \.pyi?$|^pyproject\.toml$
        pass_filenames: false
