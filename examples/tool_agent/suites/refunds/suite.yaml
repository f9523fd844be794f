version: 1
dataset: cases.yaml
generation:
  python: agent:answer
  # With a package index at hand, this is `uv sync` or `pip install -r requirements.txt`.
  setup: |
    python3 -m venv --without-pip .venv
    cp -R vendor/order_book .venv/lib/python3*/site-packages/
  interpreter: .venv/bin/python
  timeout_s: 10
checks:
  - contains
  - max_steps: 3
thresholds:
  block_release_below: 90
