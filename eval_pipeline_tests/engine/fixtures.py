"""Suite sections and provider replies that several test modules use."""

# Suite sections with no judge, and one check that the default `build_completion()` passes.
CHECKS_ONLY = {"judge": None, "checks": [{"type": "contains", "value": "here"}]}


def build_completion(text="It is here.", **overrides):
    """Return a Chat Completions body with `text`. `overrides` replace its top-level keys."""
    choice = {"finish_reason": "stop", "message": {"content": text}}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    return {"model": "gpt-4o-mini", "choices": [choice], "usage": usage} | overrides


def list_direct_calls(provider):
    """Return the model calls that `provider` received outside any batch."""
    return [request for request in provider.requests if request.is_model_call]
