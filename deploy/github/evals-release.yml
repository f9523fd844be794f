# Gates a release. Call it from the deploy workflow, and make the deploy job need it.
# The calling job must grant `contents: read` and `statuses: write`.
name: evals-release

on:
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  gate:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      statuses: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          # Otherwise the application could read the token from git's configuration.
          persist-credentials: false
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
      - name: Gate, measuring first where there is no usable score or it is too close to call
        env:
          EVALS_GITHUB_TOKEN: ${{ github.token }}
          EVALS_DATABASE_URL: ${{ secrets.EVALS_DATABASE_URL }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
        run: |
          : "${EVALS_DATABASE_URL:?an empty store would forget a blocking score}"
          sha=$(git rev-parse HEAD)
          result=0
          mapfile -d '' suites < <(git ls-files -z ':(glob)**/suites/*/suite.y*ml' ':!*node_modules/*')
          for suite in "${suites[@]:?no suite is committed}"; do
            status=0
            evals gate "$suite" --sha "$sha" --github-status || status=$?
            if [ "$status" = 3 ]; then
              # The gate decides, also after an incomplete run, which may have found a hazard.
              evals run "$suite" --sha "$sha" --lane release || true
              status=0
              evals gate "$suite" --sha "$sha" --github-status || status=$?
            fi
            if [ "$status" != 0 ]; then result=$status; fi
          done
          exit "$result"
