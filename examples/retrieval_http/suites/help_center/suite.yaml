version: 2
dataset: cases.jsonl
generation:
  http: http://127.0.0.1:8321/answer
  timeout_s: 10
checks: [contains]
gates:
  - {metric: "mean:ndcg", min: 0.8}
thresholds:
  block_release_below: 85
