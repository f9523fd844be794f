# Scores every commit of main. GitHub replaces a pending job, and one push can hold several
# commits, so each job walks on from a cursor in the store instead of scoring its own commit.
name: evals-merge

on:
  push:
    branches: [main]
  # Takes up retries, and the work of a job that was cancelled.
  schedule:
    - cron: "41 * * * *"
  workflow_dispatch:

concurrency:
  group: evals-merge
  cancel-in-progress: false

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  score:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - name: Install
        env:
          SOURCE: ${{ vars.EVALS_PACKAGE_URL }}
        run: |
          # A committed file, because a pull request from a fork gets no repository variables.
          file=.github/evals-package-url
          if [ -f "$file" ]; then SOURCE=$(tr -d '[:space:]' < "$file"); fi
          python -m pip install "eval-pipeline @ ${SOURCE:?commit the package URL in $file}"
      - name: Score each new commit
        env:
          EVALS_DATABASE_URL: ${{ secrets.EVALS_DATABASE_URL }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          SLACK_WEBHOOK_URL: ${{ secrets.SLACK_WEBHOOK_URL }}
          SLACK_PAGES_WEBHOOK_URL: ${{ secrets.SLACK_PAGES_WEBHOOK_URL }}
        run: evals poll --merges --no-providers

  # A job of its own, so that the application never runs beside a token that can write statuses.
  status:
    needs: score
    if: ${{ !cancelled() && github.event_name != 'schedule' }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      statuses: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - name: Install
        env:
          SOURCE: ${{ vars.EVALS_PACKAGE_URL }}
        run: |
          # A committed file, because a pull request from a fork gets no repository variables.
          file=.github/evals-package-url
          if [ -f "$file" ]; then SOURCE=$(tr -d '[:space:]' < "$file"); fi
          python -m pip install "eval-pipeline @ ${SOURCE:?commit the package URL in $file}"
      - name: Post the gate's decision as a commit status
        env:
          EVALS_DATABASE_URL: ${{ secrets.EVALS_DATABASE_URL }}
          EVALS_GITHUB_TOKEN: ${{ github.token }}
        run: |
          mapfile -d '' suites < <(git ls-files -z ':(glob)**/suites/*/suite.y*ml' ':!*node_modules/*')
          for suite in "${suites[@]:?no suite is committed}"; do
            # The status carries the decision, so a low score does not fail this job.
            evals gate "$suite" --sha HEAD --github-status || true
          done
