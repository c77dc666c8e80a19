# The hooks run nox from PATH, so they use the same tool versions as CI (constraints.txt).
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and import-linter
        entry: nox -s lint
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: types
        name: mypy
        entry: nox -s types
        language: system
        files: ^src/|^pyproject\.toml$
        pass_filenames: false
