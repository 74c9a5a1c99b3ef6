"""Stage 2: score each variant on each set, and judge it against the reference."""
