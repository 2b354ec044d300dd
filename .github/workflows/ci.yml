name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call: # from release.yml

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/upgrades runs the released commits
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  older-clickhouse:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        version: ["25.8", "26.3"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-versions
        env:
          VERSIONS: ${{ matrix.version }}

  older-airflow:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        release: ["3.0.6", "3.1.8", "3.2.2", "3.3.1"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-airflow
        env:
          RELEASES: ${{ matrix.release }}

  official-constraints:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        release: ["2.11.2", "3.1.8", "3.2.2", "3.3.1"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: >-
          pip install . "apache-airflow==${{ matrix.release }}" --constraint
          "https://raw.githubusercontent.com/apache/airflow/constraints-${{ matrix.release }}/constraints-3.11.txt"
