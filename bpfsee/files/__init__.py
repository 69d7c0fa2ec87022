"""Writing to the files and streams that a user names, safely also as root."""
