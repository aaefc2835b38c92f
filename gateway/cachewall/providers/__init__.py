"""What each kind of upstream supports, as plain data."""
