"""A fake of the OpenAI and Anthropic APIs on loopback, for tests and benchmarks.

    python -m eval_pipeline_tests.support.provider --port 8900 --judge-itpm 450000
    OPENAI_BASE_URL=http://127.0.0.1:8900/v1  ANTHROPIC_BASE_URL=http://127.0.0.1:8900

The generator answers ANSWER-BAD when its prompt holds "#bad", else ANSWER-GOOD. The judge fails a
prompt that holds ANSWER-BAD, in whatever JSON schema the request offers. So the right score is
known. A request is the judge's when it offers a schema, or asks a "claude" model without tools.

Limits and latency go by the model's name alone: "claude" models have the judge's, all others the
generator's. Prices are in model_specs.py. Four characters count as one token, and batches cost
half. A call is billed when it is admitted, whether or not its client waits for the reply.

A request for an OpenAI or Anthropic model must pass the SDK's types (sdk_types.py) and the vendor's
rules (request_rules.py). Any other model name stands for a lenient compatible server.

GET /ledger returns the counts of calls, tokens and dollars so far. POSTs outside /v1/ are recorded
in it under "posts", so /slack serves as a webhook. Tests use `FakeProvider`, which runs in process.
"""

from eval_pipeline_tests.support.provider.handle import FakeProvider
from eval_pipeline_tests.support.provider.options import Options
from eval_pipeline_tests.support.provider.recorded import Recorded
from eval_pipeline_tests.support.provider.script import (
    CONTENT_FILTER_ERRORS,
    Drop,
    Hang,
    Respond,
    Say,
    failure,
)

__all__ = [
    "CONTENT_FILTER_ERRORS",
    "Drop",
    "FakeProvider",
    "Hang",
    "Options",
    "Recorded",
    "Respond",
    "Say",
    "failure",
]
