# @package _global_
command: export  # Writes the results in [OpenAI's batch format](output.md#openai-export)
