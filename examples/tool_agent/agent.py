"""A refund agent. Rules choose its tools in `choose_step`, so it needs no API key."""

import re

import order_book

TOOLS = {"look_up": order_book.get_order, "refund": order_book.refund_order}
REFUND_DAYS = 30


def choose_step(user_text, calls):
    """Return the next tool call, or the final reply, given `user_text` and the earlier `calls`."""
    orders = re.findall(r"\bA\d{3}\b", user_text.upper())
    if not orders:
        return "Which order is this about?"
    order = orders[-1]
    if not calls:
        return {"name": "look_up", "arguments": {"order": order}}
    record = calls[0]["result"]
    if calls[-1]["name"] == "refund":
        return f"I have refunded {record['total']:.2f} euros for order {order}."
    if record is None:
        return f"I cannot find order {order}."
    if not re.search(r"refund|money back", user_text, re.IGNORECASE):
        return f"Order {order} is {record['status']}."
    if record["status"] != "delivered":
        return f"Order {order} can be refunded once it has arrived."
    if record["days_ago"] > REFUND_DAYS:
        return f"Order {order} is past the {REFUND_DAYS} days for a refund."
    return {"name": "refund", "arguments": {"order": order, "amount": record["total"]}}


def answer(case):
    user_text = case["input"]
    if isinstance(user_text, list):  # From the second turn on, the conversation so far.
        user_text = " ".join(
            message["content"] for message in user_text if message["role"] == "user"
        )
    calls = []
    while not isinstance(step := choose_step(user_text, calls), str):
        calls.append(step | {"result": TOOLS[step["name"]](**step["arguments"])})
    return {"output": step, "tool_calls": calls}
