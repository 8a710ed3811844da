version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
  settings:
    errorlint:
      # Callers compare etcd's errors with ==, and the tests hold the client to that.
      comparison: false
    revive:
      enable-default-rules: true
      rules:
        - name: empty-block # loops whose condition does the work
          disabled: true
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
