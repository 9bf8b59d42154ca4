"""The optional columns that are worked out from a row's prompt and completion."""
