"""The model that grades answers: its prompts and the parsing of its replies."""
