version: 1
dataset: ../help_center/cases.jsonl
generation:
  http: http://127.0.0.1:8321/answer
  timeout_s: 10
checks: [contains]
judge:
  model: claude-sonnet-5-5
  criteria: [faithfulness]
gates:
  - {metric: "mean:faithfulness", min: 0.9}
  - {metric: "mean:ndcg", min: 0.8}
thresholds:
  block_release_below: 85
