"""What each kind of upstream supports, and how to reach one."""
