"""What chat completions and legacy completions share: sampling fields, and replies made of choices."""
