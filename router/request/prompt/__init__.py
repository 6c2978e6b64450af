"""From a request's prompts or messages to token ids. Start at `encoder.py`.

`template_probe.py` finds what a model's chat template supports, and `chat_prompt.py` fits each
conversation to that template.
"""
