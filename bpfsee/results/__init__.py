"""Results as plain typed data, and their JSON form."""
