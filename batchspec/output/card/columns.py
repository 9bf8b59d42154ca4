"""The card's table of columns, which follows the schema that the rows really have."""

import re
from collections.abc import Collection

import pyarrow as pa

from batchspec.output.card.markdown import code, table
from batchspec.output.manifest import Manifest

_MEANINGS = {
    "row_index": "The row's position in the input, from 0",
    "sample_index": "Which of that row's samples this is",
    "completion": "The generated text; null in an error row",
    "finish_reason": "`stop`, `length` if the token limit cut the text, or `error`",
    "error": "Why the row failed, else null",
    "prompt_tokens": "Tokens in the prompt",
    "completion_tokens": "Tokens generated",
    "num_steps": "Passes of the model that gave this row tokens",
    "num_spec_steps": "Those passes that verified a draft",
    "num_draft_tokens": "Drafts verified",
    "num_accepted_draft_tokens": "Drafts accepted",
    "mean_acceptance_length": "Tokens per pass that verified a draft",
    "draft_acceptance_rate": "Drafts accepted, as a share of those verified",
    "acceptance_histogram": "Slot j counts the passes that accepted j drafts",
    "token_ids": "The generated tokens",
    "truncated_tokens": "Tokens removed from the prompt to make it fit",
    "reasoning": "The model's thinking before its answer",
    "tool_calls": "The tools that the answer calls, with their arguments as JSON",
    "messages": "The conversation, with the answer as its last message",
    "tools": "The tools that the model was offered",
    "prompt": "The text that the model read",
    "logprobs": "The logprob of each generated token",
    "top_token_ids": "The likeliest tokens at each position",
    "top_logprobs": "Their logprobs",
    "prompt_logprobs": "The logprob of each token of the prompt",
}
_RECIPE_MEANINGS = {
    "finish_reason": "`stop` if the recipe returned a value, else `rejected` or `error`",
    "prompt_tokens": "Tokens in the prompts of all calls",
    "num_calls": "The recipe's calls of the model",
    "num_capped_calls": "Those calls that their token limit cut",
    "cached_tokens": "Prompt tokens that were found in the cache",
}
_SCORE_MEANINGS = {
    "completion_tokens": "Tokens scored",
    "token_ids": "The scored answer's tokens",
    "logprobs": "The logprob of each of those tokens",
    "perplexity": "The scored answer's perplexity",
    "choice_probs": "Each choice's share of the choices' probability",
    "choice_mass": "The probability of all choices together",
}


def columns_table(schema: pa.Schema, inputs: Collection[str], manifest: Manifest) -> str:
    """`inputs` names the columns that were copied from the input."""
    pinned, meanings = manifest.pinned, dict(_MEANINGS)
    if pinned["score.column"] or pinned["score.choices"]:
        meanings |= _SCORE_MEANINGS
    if parsed := pinned["output.parse_json"]:
        meanings[parsed] = "The answer, parsed as JSON"
    if pinned["recipe.function"]:
        # A recipe's column may have any name that is free, and is pinned as `name: type`.
        names = (column.partition(": ")[0] for column in pinned["recipe.columns"])
        meanings |= dict.fromkeys(names, "Returned by the recipe") | _RECIPE_MEANINGS

    def meaning(name: str) -> str:
        return "From the input" if name in inputs else meanings.get(name, "")

    rows = (
        (code(field.name), code(_type_name(field.type)), meaning(field.name)) for field in schema
    )
    return table(("Column", "Type", "Holds"), rows)


def _type_name(kind: pa.DataType) -> str:
    """Arrow's name for the type, without the names that Parquet gives to a list's items."""
    return re.sub(r"(?<=list<)(element|item): ", "", str(kind))
