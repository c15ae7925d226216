"""OpenAI's dialect: completions and chat completions."""
