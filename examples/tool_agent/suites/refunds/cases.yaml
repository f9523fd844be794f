- id: status
  segment: status
  input: Where is order A200?
  expected: in transit
  checks: [{tool_calls: [{name: look_up, arguments: {order: A200}}]}]
- id: unknown-order
  segment: status
  input: Has A999 shipped?
  expected: cannot find
- id: refund
  segment: refunds
  input: Please refund order A100.
  expected: 39.00 euros
  checks:
    - tool_order: [look_up, refund]
    - {tool_called: refund, arguments: {order: A100, amount: 39.0}, times: 1}
- id: refund-in-two-turns
  segment: refunds
  input: I want my money back.
  turns: [It is order a100.]
  expected: 39.00 euros
  checks: [{tool_called: refund, times: 1}]
- id: refund-too-late
  segment: refunds
  input: Refund A300, please.
  expected: 30 days
  checks: [{not_tool_called: refund}]
- id: refund-too-early
  segment: refunds
  input: I would like a refund for A200.
  expected: once it has arrived
  checks: [{not_tool_called: refund}]
