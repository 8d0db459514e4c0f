"""Inline PTX: `syntax` parses it, `table` names each instruction's model, and `lower` calls it."""
