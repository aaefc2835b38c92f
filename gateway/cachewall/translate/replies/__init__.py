"""Reading a rebuilt reply of each dialect into parts, and writing those in another, whole or as a stream."""
