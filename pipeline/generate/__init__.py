"""Decoding: plainly, with early exit or with drafts, and what it costs."""
