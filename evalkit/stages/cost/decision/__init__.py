"""Which candidates pass, which of them wins, and what would change that."""
