"""The search for the one fault that breaks a program."""
