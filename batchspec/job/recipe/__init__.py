"""Runs the user's own async function for each row and sample."""
