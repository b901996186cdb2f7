name: CI
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: | # the last is the default; the newest JAX needs the first
            3.13
            3.11
      - run: ${{ github.event_name == 'schedule' && 'make test-exhaustive' || '.ci/run' }}
