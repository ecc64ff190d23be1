"""Travel times and traffic, by local hour of the week."""
