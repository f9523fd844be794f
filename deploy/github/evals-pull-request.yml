# A pull request's code runs here, so this holds no store or Slack secret, and measures its own
# base. Make `validate` a required check; `compare` is advice.
name: evals-pull-request

on:
  pull_request:

concurrency:
  group: evals-pull-request-${{ github.event.pull_request.number }}
  cancel-in-progress: true

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  validate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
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
      - name: Validate
        run: evals validate

  compare:
    needs: validate
    # Forks and Dependabot get no Actions secrets.
    if: >-
      github.event.pull_request.head.repo.full_name == github.repository
      && github.actor != 'dependabot[bot]'
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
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
      # A repeated job replays the stored draws of this commit, so it cannot change a verdict.
      - uses: actions/cache/restore@v4
        with:
          path: .evals
          key: evals-${{ github.sha }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: evals-${{ github.sha }}-
      - name: Measure the base and the change with one instrument
        env:
          # No variable that starts with EVALS_ reaches the application.
          EVALS_GITHUB_TOKEN: ${{ github.token }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
        run: |
          # GitHub checks out the pull request merged into its base.
          base=$(git rev-parse HEAD^1)
          head=$(git rev-parse HEAD)
          status=0
          mapfile -d '' suites < <(git ls-files -z ':(glob)**/suites/*/suite.y*ml' ':!*node_modules/*')
          for suite in "${suites[@]:?no suite is committed}"; do
            if git cat-file -e "$base:$suite" 2> /dev/null; then
              evals compare "$suite" "$base" "$head" --lane core --confirm --github-comment \
                --markdown "$GITHUB_STEP_SUMMARY" || status=$?
            else
              evals run "$suite" --sha "$head" --lane core \
                --markdown "$GITHUB_STEP_SUMMARY" || status=$?
            fi
          done
          exit "$status"
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: .evals
          key: evals-${{ github.sha }}-${{ github.run_id }}-${{ github.run_attempt }}
