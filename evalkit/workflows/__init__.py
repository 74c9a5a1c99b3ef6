"""What the commands do: whatever sets up, repeats, joins or compares stages."""
