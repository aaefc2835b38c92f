"""Files in, frozen typed objects out."""
