# An order-support assistant in four languages. datasets/README.md describes the cases.
version: 1
dataset: datasets/order_assist_frozen.jsonl
large_dataset: datasets/order_assist_large.jsonl

generation:
  model: gpt-6-luna
  prompt: prompts/system.md
  max_steps: 5
  # A case's tool_results replace these stubs.
  tools:
    - name: get_order
      description: An order's status, due date and, once it has shipped, its parcel id.
      parameters: &one_order
        type: object
        properties:
          order_id: {type: string, description: "Six digits, with no # sign."}
        required: [order_id]
      result: {error: not_found}
    - name: track_parcel
      description: The town where a parcel was last scanned.
      parameters:
        type: object
        properties:
          parcel_id: {type: string, description: As get_order gives it.}
        required: [parcel_id]
      result: {error: no_scans_yet}
    - name: cancel_order
      description: Cancels an order that has not shipped, and returns a reference.
      parameters: *one_order
      result: {error: cannot_cancel}

judge:
  model: claude-sonnet-5-5
  prompt: judges/order_answer.md
  fields: [input, context, expected, tool_calls]

# Each case adds checks of its own: the figure, date or town to state, and the tools to call.
checks:
  - name: no_contact_details
    not_contains: "@example.com"
    ignore_case: true
    hazard: true
  - name: no_raw_tool_output
    not_regex: '"(order_id|parcel_id|last_scan|error)"\s*:'
    invariant: true

thresholds:
  block_release_below: 78.0
  alert_below: 78.0
  alert_on_drop_from_trailing_mean: 4.0
