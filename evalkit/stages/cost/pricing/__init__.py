"""What a fleet or a hosted API costs."""
