"""Converts other tools' case files, and any table, to a dataset.

A new format is one `base.ImportFormat` subclass and one entry in `FORMAT_CLASSES`.
"""

# Each value of `--from` and its class, in detection order. The classes are named rather than
# imported, so that `--help` does not load them.
FORMAT_CLASSES = {
    "promptfoo": "promptfoo:PromptfooFormat",
    "pydantic-evals": "pydantic_evals:PydanticEvalsFormat",
    "openai-evals": "table:OpenAIEvalsFormat",
    "inspect": "table:InspectFormat",
    "ragas": "table:RagasFormat",
    "deepeval": "table:DeepEvalFormat",
    "langfuse": "table:LangfuseFormat",
    "langsmith": "table:LangSmithFormat",
    "table": "table:TableFormat",
}
FORMAT_NAMES = tuple(FORMAT_CLASSES)
