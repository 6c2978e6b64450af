"""The OpenAI API in front of the workers. Never imports torch."""
