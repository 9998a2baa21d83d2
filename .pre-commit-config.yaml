# The hooks use the pinned tools that `scripts/setup dev` installs.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: lint-imports
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
