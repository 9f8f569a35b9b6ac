__version__ = "0.1.0"

# Raise it with any change that would make an older client and a newer server misunderstand each other, or the reverse.
CLIENT_PROTOCOL = 1
