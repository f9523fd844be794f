# The scheduled lanes, provider events and the dead-man's switch, for teams with no daemon.
# It has no concurrency group, in which a poll could replace the day's pending tripwire.
name: evals-drift

on:
  schedule:
    - cron: "0 3 * * *"
    - cron: "0 4 * * 0"
    - cron: "23 * * * *"
  repository_dispatch:
    types: [provider-event]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  watch:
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
      - name: Record the event
        if: github.event_name == 'repository_dispatch'
        env:
          EVALS_DATABASE_URL: ${{ secrets.EVALS_DATABASE_URL }}
          TITLE: ${{ github.event.client_payload.title }}
        run: evals event -- "${TITLE:-A provider event}"
      - name: Poll, and run what is due
        env:
          EVALS_DATABASE_URL: ${{ secrets.EVALS_DATABASE_URL }}
          EVALS_REQUEST_LOG_URL: ${{ secrets.EVALS_REQUEST_LOG_URL }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          SLACK_WEBHOOK_URL: ${{ secrets.SLACK_WEBHOOK_URL }}
          SLACK_PAGES_WEBHOOK_URL: ${{ secrets.SLACK_PAGES_WEBHOOK_URL }}
          TICK: ${{ github.event.schedule || github.event_name }}
        run: |
          case "$TICK" in
            "0 3 * * *" | workflow_dispatch) evals poll --start tripwire ;;
            "0 4 * * 0") evals poll --start weekly ;;
            *) evals poll ;;
          esac
      - name: Check for silence
        if: ${{ !cancelled() }}
        env:
          EVALS_DATABASE_URL: ${{ secrets.EVALS_DATABASE_URL }}
          EVALS_HEARTBEAT_URL: ${{ secrets.EVALS_HEARTBEAT_URL }}
          SLACK_WEBHOOK_URL: ${{ secrets.SLACK_WEBHOOK_URL }}
          SLACK_PAGES_WEBHOOK_URL: ${{ secrets.SLACK_PAGES_WEBHOOK_URL }}
        run: evals watchdog
