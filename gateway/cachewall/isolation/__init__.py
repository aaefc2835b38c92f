"""What is known of each route's walls, and the one status that follows from it."""
